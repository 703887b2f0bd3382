"""Find the identifiers, email addresses, dates and amounts in English text, however written."""

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from decimal import Decimal


@dataclass(frozen=True)
class Fact:
    text: str
    readings: set[Hashable]  # Evidence for any one supports it. Empty if it needs no evidence.
    shows: set[Hashable]  # The readings that it supports, when it is itself the evidence.


_MONTHS = "january february march april may june july august september october november december"
_COUNTS = "one two three four five six seven eight nine ten eleven twelve"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_COUNTS.split(), 1)} | {
    word: n * 10 for n, word in enumerate(_TENS.split(), 2)
}
_SCALES = {"k": 3, "thousand": 3, "m": 6, "million": 6, "bn": 9, "billion": 9, "cents": -2}
_CURRENCIES = {
    "$": r"\$|\b(?:USD|CAD|AUD|dollars?)\b",
    "€": r"€|\b(?:EUR|euros?)\b",
    "£": r"£|\b(?:GBP|pounds?)\b",
    "¥": r"¥|\b(?:JPY|CNY|yen)\b",
    "₹": r"₹|\b(?:INR|rupees?)\b",
}
_CURRENCY = "|".join(_CURRENCIES.values()).replace(r"\b", "")
# In lower case, "may" is nearly always the verb.
_MONTH = "|".join(f"{m[:3]}(?:{m[3:]})?" for m in _MONTHS.split() if m != "may")
_MONTH = rf"(?P<month>{_MONTH}|sept|(?-i:May|MAY))\b\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?P<year>(?:19|20)\d\d)\b"
_TIME = r"(?:T\d\d:[\d:.]++(?:Z|[+-][\d:]++)?)?"
_NUMBER = rf"(?P<number>\d{{1,18}}+(?:[.,]\d{{1,18}}+){{0,6}}+|\b(?:{'|'.join(_WORDS)})\b)"
_SCALE = r"(?: ?(?P<scale>k|thousand|m|million|bn|billion)\b)?"
_ALONE = r"(?<![\w.-])"
_LINK = r"(?:s?:? | is | was | of )"  # Between a noun and its number.
_PLAIN = str.maketrans("\u2010\u2011\u2212\u00a0\u202f", "---  ", "*`")


def facts(text: str) -> Iterator[Fact]:
    """Each rule takes its matches out of the text, so the 100 in "A-100" is no amount."""
    text = text.translate(_PLAIN)
    for pattern, read in _RULES:
        rest, end = [], 0
        for match in pattern.finditer(text):
            if fact := read(match):
                yield fact
                rest.append(text[end : match.start()])
                end = match.end()
        text = "\n".join([*rest, text[end:]])


def currencies(text: str) -> set[str]:
    return {sign for sign, names in _CURRENCIES.items() if re.search(names, text, re.IGNORECASE)}


def _link(match: re.Match[str]) -> Fact:
    link = match[0].rstrip(".,;:!?/")
    inside = {
        key for fact in facts(link.partition("//")[2].replace("/", " ")) for key in fact.shows
    }
    return Fact(link, {link}, {link} | inside)


def _email(match: re.Match[str]) -> Fact:
    return Fact(match[0], {match[0].lower()}, {match[0].lower()})


def _date(match: re.Match[str]) -> Fact | None:
    parts = match.groupdict()
    year, day = (int(parts[name]) if parts.get(name) else None for name in ("year", "day"))
    name = parts["month"]
    month = (
        int(name)
        if name.isdigit()
        else [m[:3] for m in _MONTHS.split()].index(name.casefold()[:3]) + 1
    )
    orders = {(month, day), (day, month)} if parts.get("either") else {(month, day)}
    dates = {(year, m, d) for m, d in orders if m and m <= 12 and (d or 1) <= 31}
    vaguer = {key for y, m, d in dates for key in ((None, m, d), (y, m, None), str(y))}
    return Fact(match[0], {*dates}, {*dates, *vaguer}) if dates else None


def _values(match: re.Match[str]) -> set[Hashable]:
    """What a number may mean: "1,234" is a thousand and more, "5,00" is five, "1.234" is either."""
    number, parts = match["number"].casefold(), match.groupdict()
    plain = {str(_WORDS[number])} if number in _WORDS else set()
    if re.fullmatch(r"\d+(,\d\d\d?)*(?<!,\d\d)(\.\d+)?", number):
        plain.add(number.replace(",", ""))
    if re.fullmatch(r"\d+(\.\d{3})*(,\d\d?)?", number):
        plain.add(number.replace(".", "").replace(",", "."))
    scale = "cents" if parts.get("cents") else (parts.get("scale") or "").casefold()
    return {Decimal(digits).scaleb(_SCALES.get(scale, 0)) for digits in plain}


def _amount(match: re.Match[str]) -> Fact | None:
    values = _values(match)
    return Fact(match[0], values, values | {match["number"]}) if values else None


def _number(match: re.Match[str]) -> Fact:
    """A bare number is more often a count than an amount, unless it is long or has cents."""
    number, values = match["number"], _values(match)
    checked = match.groupdict().get("named") or re.search(r"\d{4}|,\d{3}|\.\d\d$", number)
    return Fact(match[0], values | {number} if checked else set(), values | {number})


def _identifier(match: re.Match[str]) -> Fact | None:
    token = match[0].lower()
    quantity = re.fullmatch(r"[\d.]+([a-z]{0,3}|(-[a-z]+)+)|\d\d?-\d\d?|[a-z]+-\d\d?-[a-z]+", token)
    if quantity and token.count(".") < 2:  # 3rd, 50mb, 30-day, 3-5
        return None
    name = re.fullmatch(r"[a-z]{1,5}\d", token)  # mp3, oauth2
    keys = [re.sub(r"^v(?=\d)|[-_]", "", part) for part in (token, *token.split("."))]
    shows = {*keys, *re.findall(r"\d+", token)} if token.count(".") < 2 else {keys[0]}
    return Fact(match[0], set() if name else {keys[0]}, {*shows})


_Reader = Callable[[re.Match[str]], Fact | None]
_PATTERNS: list[tuple[str, _Reader]] = [
    (r"\bhttps?://(?=\w)[^\s<>\"')\]\\]++", _link),
    (r"(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)++", _email),
    (rf"{_ALONE}(?P<year>\d{{4}})[-/](?P<month>\d\d?)[-/](?P<day>\d\d?){_TIME}(?![\w-])", _date),
    (rf"{_ALONE}(?P<month>\d\d?)(?P<either>[-/.])(?P<day>\d\d?)(?P=either){_YEAR}", _date),
    (rf"(?<!#){_ALONE}{_DAY}(?: of)?[ -]{_MONTH}(?! \d\d?\b(?!:))(?:,?[ -]{_YEAR})?", _date),
    (rf"\b{_MONTH} (?:the )?{_DAY}(?:,? {_YEAR})?", _date),
    (rf"\b{_MONTH},? (?:of )?{_YEAR}", _date),
    (rf"(?:[$€£¥₹]|\b(?-i:USD|CAD|AUD|EUR|GBP|JPY|CNY|INR)) ?-?{_NUMBER}{_SCALE}", _amount),
    (
        rf"{_ALONE}-?{_NUMBER}{_SCALE} ?(?:{_CURRENCY}|(?P<cents>cents?|pence)|%|percent)(?!\w)",
        _amount,
    ),
    (rf"\b(?P<cents>cents|pence): -?{_NUMBER}", _amount),
    (rf"\b(?:amount|balance|cost|fee|price){_LINK}-?{_NUMBER}(?![\w-])", _amount),
    (r"(?<![\w-])(?<!\w\.)(?=(?:\w|[-.](?=\w))*?\d)\w++(?:[-.]\w++)*+", _identifier),
    (
        rf"(?P<named>#|\b(?:account|id|invoice|issue|number|order|ticket)(?:: | ))(?=\d){_NUMBER}",
        _number,
    ),
    (rf"(?<!\d){_NUMBER}", _number),
]
_RULES = [(re.compile(pattern, re.IGNORECASE | re.ASCII), read) for pattern, read in _PATTERNS]
