"""Each student's reverse KL to a teacher, in nats a token of its own completions. It uses nothing of Shoal's.

Arguments: a file of GSM8K's rows, the teacher, and the students.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS, AT_ONCE, NEW_TOKENS = 64, 16, 32


@torch.no_grad()
def reverse_kl(student: Any, teacher: Any, tokenizer: Any, questions: list[str]) -> float:
    torch.manual_seed(0)
    per_token = []
    for start in range(0, len(questions), AT_ONCE):
        chats = [[{"role": "user", "content": question}] for question in questions[start : start + AT_ONCE]]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        plainly = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": NEW_TOKENS}
        drawn = student.generate(**batch, **plainly)[:, batch["input_ids"].shape[1] :].tolist()
        for prompt, mask, tokens in zip(batch["input_ids"], batch["attention_mask"], drawn, strict=True):
            length = tokens.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in tokens else len(tokens)
            ids = torch.tensor([prompt[mask.bool()].tolist() + tokens[: length - 1]])
            own, theirs = (model(ids, logits_to_keep=length).logits[0].log_softmax(1) for model in (student, teacher))
            per_token.append((own.exp() * (own - theirs)).sum(1))
    return torch.cat(per_token).mean().item()


def main(data: str, teacher_name: str, *students: str) -> None:
    def load(name: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    questions = [json.loads(line)["question"] for line in Path(data).read_text(encoding="utf-8").splitlines()[:PROMPTS]]
    teacher, tokenizer = load(teacher_name), AutoTokenizer.from_pretrained(students[0], padding_side="left")
    figures = [reverse_kl(load(name), teacher, tokenizer, questions) for name in students]
    Path("figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
