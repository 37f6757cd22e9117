"""Rows as people bring them, on the real templates where they once went wrong."""

from pathlib import Path

import pytest

from shoal._data.options import DataOptions
from shoal._data.prompt_rows import inspect_prompts
from shoal._data.training_rows import inspect
from tests.data.conftest import trained, whole
from tests.data.tokenizers import real_tokenizer

ROWS = Path(__file__).with_name("rows")
END = "<|im_end|>"
NO_THOUGHT = "<think>\n\n</think>\n\n"
QWEN_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>' + END
OSS_CALL = ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Oban"}<|call|>'
LLAMA_CALL = '{"name": "tide", "parameters": {"port": "Oban"}}<|eot_id|>'
GLM_CALL = (
    "\n<think></think>\n<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Oban</arg_value>\n</tool_call>"
    "<|observation|>"
)
XML_CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>\n</tool_call>" + END


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


DEEPSEEK_CALL = deepseek(
    '\n</think>\n\n<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>tide\n```json\n{"port": "Oban"}\n```'
    "<|tool_call_end|><|tool_calls_end|><|end_of_sentence|>"
)
DEEPSEEK_THOUGHT = deepseek("Three and four make seven.\n</think>\n\n7<|end_of_sentence|>")


def read(name, template, **options):
    return inspect(ROWS / f"{name}.jsonl", real_tokenizer(template), DataOptions(**options), limit=10)


@pytest.mark.parametrize(
    ("name", "template", "targets", "context"),
    [
        ("tool-arguments-as-text", "qwen2_5", [QWEN_CALL], "Tide table."),
        ("tool-arguments-as-text", "llama3_1", [LLAMA_CALL], "Tide table."),
        ("tool-arguments-as-text", "gptoss", [OSS_CALL], "Tide table."),
        (
            "tool-arguments-as-text",
            "gemma4",
            ['<|tool_call>call:tide{port:<|"|>Oban<|"|>}<tool_call|><|tool_response>'],
            "Tide table.",
        ),
        ("tool-arguments-as-text", "qwen3_6", ["\n</think>\n\n" + XML_CALL], "Tide table."),
        ("tool-arguments-as-text", "glm4moe", [GLM_CALL], "Tide table."),
        ("tool-arguments-as-text", "deepseekv3", [DEEPSEEK_CALL], "Tide table."),
        ("reasoning-in-last-turn", "deepseek_r1_distill", [DEEPSEEK_THOUGHT], "<think>\nThree"),
        ("reasoning-in-last-turn", "deepseekv3", [DEEPSEEK_THOUGHT], "<think>\nThree"),
        ("developer-turn", "qwen3", [NO_THOUGHT + "Berth four is free." + END], "system\nAnswer as a harbour"),
        ("developer-turn", "qwen2_5", ["Berth four is free." + END], "system\nAnswer as a harbour"),
        ("ends-on-tool-call", "glm4moe", [GLM_CALL], "Tide at Oban?"),
        ("context-column", "smollm2", ["At nine." + END], "user\nThe ferry leaves at nine.\n\nWhen does it leave?"),
        ("system-prompt-column", "smollm2", ["Bonjour." + END], "system\nAnswer in French."),
        ("turn-marked-untrained", "smollm2", ["4" + END] * 2, "assistant\n5"),
        ("row-labelled-bad", "smollm2", ["4" + END], "2+2?"),
        ("preference-pair", "smollm2", ["4" + END], "assistant\nHello."),
        ("answer-inside-prompt", "smollm2", ["4" + END], "assistant\n5"),
        ("template-variables", "qwen3", ["4" + END], NO_THOUGHT + "4"),
        ("text-with-own-eos", "smollm2", [f"user\nHi{END}\n<|im_start|>assistant\nHello.{END}"], "<|im_start|>"),
        ("layout-anthropic-system-blocks", "qwen3", [NO_THOUGHT + "A" + END], "system\nSYS" + END),
        ("layout-anthropic-thinking", "qwen3", ["<think>\nR\n</think>\n\nA" + END], "user\nQ"),
        ("layout-anthropic-tool-use", "qwen3", [NO_THOUGHT + QWEN_CALL, NO_THOUGHT + "A" + END], "response>\nRES\n"),
        ("layout-openai-function-call", "qwen3", [NO_THOUGHT + QWEN_CALL, NO_THOUGHT + "A2" + END], "Tide table."),
        (
            "layout-openai-function-call-empty-content",
            "qwen3",
            [NO_THOUGHT + QWEN_CALL, NO_THOUGHT + "A2" + END],
            "response>\nRES\n",
        ),
        ("layout-sharegpt-bare-tools", "gptoss", [OSS_CALL], "// Tide table.\ntype tide"),
        ("layout-text-value-parts", "qwen3", [NO_THOUGHT + "Hello." + END], "user\nHi" + END),
        ("layout-tool-result-object", "llama3_1", [LLAMA_CALL, "A<|eot_id|>"], '\n\n{"high": "09:10"}<|eot_id|>'),
    ],
)
def test_what_is_trained_and_what_it_follows(name, template, targets, context):
    _, views = read(name, template)
    assert trained(*views) == targets
    assert context in whole(views[-1])


def test_the_token_between_two_channels_is_no_stop_token():
    summary, views = read("two-channels", "gptoss")
    assert real_tokenizer("gptoss").convert_ids_to_tokens(summary.stop_ids) == ["<|return|>"]
    assert all("Check the table.<|end|>" in text and text.endswith("High.<|return|>") for text in trained(*views)[1:])


@pytest.mark.parametrize(
    ("name", "said"),
    [("row-labelled-bad", "Dropped 1 row (line 1) labelled as bad"), ("preference-pair", "'chosen' answer is trained")],
)
def test_what_is_left_out_is_said(name, said):
    [warning] = read(name, "smollm2")[0].warnings()
    assert said in warning


def test_a_flag_sets_a_template_variable_for_every_row():
    _, views = read("developer-turn", "qwen3", template_variable=("enable_thinking=false",))
    assert trained(*views) == ["Berth four is free." + END]


@pytest.mark.parametrize(
    ("name", "options", "answers", "ending"),
    [
        ("answer-column-and-turn.jsonl", {}, ["4"], f"2+2?{END}\n<|im_start|>assistant\n"),
        ("prefill.jsonl", {}, ["10"], "assistant\nStep 1:"),
        ("nested-answer.parquet", {}, ["2", "3", "4", "5"], "assistant\n"),
        ("nested-answer.parquet", {"completion_column": "extra_info.index"}, ["0", "1", "2", "3"], "assistant\n"),
    ],
)
def test_prompts_and_their_answers(name, options, answers, ending):
    tokenizer = real_tokenizer("smollm2")
    _, rows = inspect_prompts(ROWS / name, tokenizer, DataOptions(**options), limit=10)
    assert [row.answer for _, row in rows] == answers
    assert tokenizer.decode(rows[0][0]).endswith(ending)
