"""The work that llguidance may do. The router's check and the workers use the same limits."""

from llguidance import LLParserLimits

_ITEMS_FOR_DEPTH = 2**14
_ROWS_IN_A_STEP = 128


def parser_limits(definition: str) -> LLParserLimits:
    """A row of the parser has room for the whole grammar, so no choice is too wide for it."""
    items = _ITEMS_FOR_DEPTH + len(definition)
    return LLParserLimits(
        max_items_in_row=items,
        step_max_items=_ROWS_IN_A_STEP * items,
        initial_lexer_fuel=20_000_000,
        step_lexer_fuel=20_000_000,
        max_grammar_size=1_000_000,
        verbose_errors=False,
    )
