"""The apostrophe that keeps a spreadsheet from running text as a formula: put on, and taken off."""

import re

from ppmix.cli.sheet import as_number

# Text that has such an apostrophe already gets another, so that reading undoes writing exactly.
_FORMULA = r"'*(\s*[=+@-]|[\t\r])"
_FORMULA_SQL = _FORMULA.replace("'", "''")


def guarded_sql(text: str) -> str:
    is_formula = f"regexp_matches({text}, '^{_FORMULA_SQL}')"
    is_number = f"coalesce(isfinite({as_number(text)}), false)"
    return f"CASE WHEN {is_formula} AND NOT {is_number} THEN '''' || {text} ELSE {text} END"


def unguarded_sql(text: str) -> str:
    stripped = rf"regexp_replace({text}, '^''({_FORMULA_SQL})', '\1')"
    return f"CASE WHEN starts_with({text}, '''') THEN {stripped} ELSE {text} END"


def unguarded(text: str) -> str:
    return re.sub(f"^'({_FORMULA})", r"\1", text)
