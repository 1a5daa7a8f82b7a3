"""The argument type of flags that take a length."""

from argparse import ArgumentTypeError


def parse_length(text: str, unit: str = "mm") -> float:
    """The value of a flag in `unit`: a plain number, or a length in feet and inches."""
    from codebrim_tools.survey.units import parse_us_length

    try:
        return parse_us_length(text, unit) or float(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is neither a number of {unit} nor a length such as 6in or 2.5ft") from error
