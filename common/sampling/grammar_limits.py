"""The work that llguidance may do. The router's check and the workers use the same limits."""

from llguidance import LLMatcher, LLParserLimits

_TOKENS_IN_A_STEP = 16


def parser_limits(definition: str) -> LLParserLimits:
    """They grow with the grammar, so that no choice in it is too wide for the parser.

    The fixed parts are for ambiguity and right recursion, whose cost grows with the output.
    """
    return LLParserLimits(
        max_items_in_row=2**14 + len(definition),
        step_max_items=2**18 + 8 * len(definition),
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=20_000_000,
        max_grammar_size=1_000_000,
        verbose_errors=False,
    )


def consume(matcher: LLMatcher, tokens: list[int]) -> None:
    """Any number of them. Only a mask renews the fuel of a step, so a long run needs a few."""
    for start in range(0, len(tokens), _TOKENS_IN_A_STEP):
        if start:
            matcher.compute_bitmask()
        matcher.consume_tokens(tokens[start : start + _TOKENS_IN_A_STEP])
