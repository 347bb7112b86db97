"""Finds the numbers in a text, plain or in LaTeX, and gives their exact values."""

import re
import unicodedata
from fractions import Fraction

BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_DECIMAL = r"(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
_ARGUMENT = rf" *(?:{BRACED}|\d)"
_ATOM = (
    rf"(?:\\frac{_ARGUMENT}{_ARGUMENT}|\\sqrt(?:\[\d\])?{_ARGUMENT}|\\pi\b|\d*\.\d*\\overline{BRACED}|{_DECIMAL}"
    r"|\((?=[^)]*\d)(?:[-+*/^{}\d. ]|\\frac){1,60}\))"
)
_POWER = rf"{_ATOM}(?:\^(?:{BRACED}|-?\d+))?"
_PRODUCT = rf"{_POWER}(?:(?:/| *\\(?:times|cdot) *| *(?=\\(?:frac|sqrt|pi\b))){_POWER})*"
# A dash is a sign unless it joins two things. A unit's exponent is no number.
NUMBER = re.compile(rf"(?:(?<![\w)}}])-)?(?<![\d^])(?<!\^[-{{])(?<!\^\{{-){_PRODUCT}", re.ASCII)
EXPRESSION = re.compile(rf"(?:\A *- +)?{NUMBER.pattern}(?: *(?:[-+*/]|\\div) *{_PRODUCT})*", re.ASCII)

# Each way to write a thing becomes one way, in this order.
_SPELLINGS = {
    r"\u2212|\u2013(?=\\?\$?[\d\\])": "-",
    r"\b[Nn]egative (?=\\?\$?\d)": "-",
    "\u00d7": r"\\times ",
    r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}(?!\d))": ",",
    r"\\[!()\[\]]|\\?\$|[£€¥]|\\(?:left|right|displaystyle)\b|\^\{?\\circ\b\}?": "",
    r"(?<=\d)\((?=-?\d)": r"\\times (",
    r"\\[,;: ]|~|\\q?quad\b": " ",
    r"\\(?:text|math)[a-z]*\{([^{}]*)\}|\\mbox\{([^{}]*)\}": r"\1\2",
    r"\\(?:[dtcs]|nice)frac": r"\\frac",
    r"\{([^{}]+?) *\\over\b *([^{}]+)\}": r"{\\frac{\1}{\2}}",
    r"(?<![\d.,])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
}
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:,\d{3})+(?!\d)")
_SMALL_EXPONENT = re.compile(r"\^(?:\{-?\d{1,2}\}|-?\d{1,2}(?![\d.]))")


def _spelled_fraction(match: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", match[0]).split("\u2044")
    return rf"\frac{{{top}}}{{{bottom}}}"


def normalized(text: str) -> str:
    """Without currency signs, thousands separators and typesetting, and with every fraction as `\\frac`."""
    text = re.sub("[¼-¾⅐-⅞]", _spelled_fraction, text)
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)


def value(expression: str) -> Fraction | None:
    """None unless it is a rational number. Only small arithmetic reaches the parser, so none needs a time limit."""
    if len(expression) > 100:
        return None
    if re.fullmatch(rf"-?{_DECIMAL}", expression):
        return Fraction(expression)
    arithmetic = re.fullmatch(r"(?:[-+*/^(){}\[\]\d. ]|\\(?:frac|sqrt|times|cdot|div))+", expression)
    if not arithmetic or expression.count("^") > min(2, len(_SMALL_EXPONENT.findall(expression))):
        return None
    from latex2sympy2_extended import NormalizationConfig, latex2sympy  # slow to import, and seldom needed
    from sympy import Float, Rational

    expression = re.sub(r"\^(-?\d+)", r"^{\1}", expression)
    try:
        parsed = latex2sympy(expression, normalization_config=NormalizationConfig(malformed_operators=True))
        exact = parsed.xreplace({number: Rational(str(number)) for number in parsed.atoms(Float)}).doit()
    except Exception:  # the parser raises bare Exceptions
        return None
    return Fraction(exact.p, exact.q) if exact.is_Rational else None
