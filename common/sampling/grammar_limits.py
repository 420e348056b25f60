"""The work that llguidance may do. The router's check and the workers use the same limits."""

from llguidance import LLParserLimits


def parser_limits(definition: str) -> LLParserLimits:
    """They grow with the grammar, so that no choice in it is too wide for the parser.

    The fixed parts are for ambiguity and right recursion, whose cost grows with the output.
    """
    return LLParserLimits(
        max_items_in_row=2**14 + len(definition),
        step_max_items=2**18 + 8 * len(definition),
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=5_000_000,
        max_grammar_size=1_000_000,
        verbose_errors=False,
    )
