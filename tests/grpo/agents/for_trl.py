"""An environment, tools and a reward in the form that TRL's `GRPOTrainer` takes. They know nothing of Shoal."""

import asyncio
import threading


class Counter:
    def __init__(self):
        self._lock = threading.Lock()  # which cannot be pickled

    def reset(self, Target, **kwargs) -> str | None:
        self.count, self.target, self.is_over = 0, Target, False
        return f" Count to {Target}."

    def increment(self, step: int) -> int:
        """
        Increment the counter.

        Args:
            step: How much to add.

        Returns:
            The new count.
        """
        if self.is_over:
            raise ValueError("Game over.")
        self.count += step
        self.is_over = self.count >= self.target
        return self.count

    def get_reward(self) -> float:
        return float(self.count == self.target)


async def multiply(a: int, b: int) -> int:
    """
    Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    await asyncio.sleep(0)
    return a * b


def counted(environments, prompts, completions, **kwargs):
    assert all(prompt[-1]["content"].endswith(f"to {one.target}.") for prompt, one in zip(prompts, environments))  # noqa: B905
    results = [sum(message["role"] == "tool" for message in messages) for messages in completions]
    return [one.count + count / 10 for one, count in zip(environments, results, strict=True)]
