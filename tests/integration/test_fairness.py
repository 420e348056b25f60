"""A short request is served while large ones fill a real stack."""

import json

from tests.support.processes import assert_handed_off, output_of


def test_a_short_request_is_served_while_one_with_many_choices_fills_the_pool(stack):
    short = {"prompt": [9, 8, 7], "max_tokens": 4, "logprobs": 1}
    alone = stack.complete(**short)
    with stack.stream([5] * 12, n=128, max_tokens=700) as large:
        chunks = (line.removeprefix("data: ") for line in large.iter_lines() if line)
        begun = set()
        while len(begun) < 128:
            begun.add(json.loads(next(chunks))["choices"][0]["index"])
        beside = stack.complete(**short)
        # The pool holds one whole reply, so they finish in turn, and most are still waiting.
        assert stack.workers("decode")[0]["waiting"] > 64
    assert_handed_off(beside)
    assert output_of(beside) == output_of(alone)
    stack.wait_until_nothing_is_held()
