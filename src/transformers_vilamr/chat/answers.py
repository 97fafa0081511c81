"""Reading the final answer out of a reply. What cannot be read is None, never a guess."""

# The patterns hold other scripts' letters and punctuation on purpose.
# ruff: noqa: RUF001

import re
import unicodedata
from collections.abc import Sequence

from ..data.cells import LETTERS
from .thoughts import split_thoughts

# "Answer:", "the final answer is", "the correct option is:", a heading "Answer", and their like.
# The lookahead for the first letter changes no match. It only makes the search faster.
_CUE = re.compile(
    r"\b(?=[abcr])(?<!wrong )(?<!incorrect )(?<!if the )(?<!says )(?<!reads )"
    r"(?:answer(?: to (?:the|this) question)?|(?:correct|right|best) (?:option|choice))[*_\" ]{0,6}"
    r"(?:(?P<label>[:\uff1a=]|- |(?-i:(?<=Answer)|(?<=Answer\*\*))\r?\n)|(?:is|would be|should be|must be)\b"
    r"(?: (?:clearly|therefore|thus|actually|indeed|(?:most )?likely|probably)\b)?[*_ ]{0,6}(?P<late_label>:)?)",
    re.IGNORECASE,
)
_BRACES = re.compile(r"(\\boxed ?\{|\\[\\{}]|[{}])")
# A box or a tag is rewritten as a label, and this character marks where it closed. Python counts it as white space.
_CLOSED = "\x1e"
_REPEATED_BOX = re.compile(rf"(\nAnswer: [^{_CLOSED}\n]{{1,200}}{_CLOSED}\n)[ $,]{{0,8}}(?=\1)")
_JOINED_BOXES = re.compile(rf"{_CLOSED}\n[ $\\()]{{0,6}},? ?(or|and|,)[ $\\()]{{0,6}}\nAnswer: ")
# "Answer" in other widely used languages.
_OTHER_WORDS = ("答案", "答え", "정답", "antwort", "respuesta", "resposta", "risposta", "réponse", "ответ")
_OTHER_LABEL = re.compile(rf"(?:{'|'.join(_OTHER_WORDS)})(?: finale?)?[* ]{{0,3}}[:：]", re.IGNORECASE)
_OTHER_CUE = re.compile(r"答案[是为]|答えは|정답은")
_REVISED_VALUE = re.compile(r"[*_ ]{0,6}[-$\\.]{0,2}[\d\\]")
_EXPLANATION = re.compile(rf"{_CLOSED}|\n[*_# ]{{0,6}}(?:Explanation|Reason(?:ing)?|Rationale)[*_]{{0,2}}:")
# Full-width forms, and the punctuation of Chinese, Japanese, Arabic and Hindi, as their ASCII counterparts.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    dict(zip("、،؛؟「」『』【】", ',,;?""""[]', strict=True)) | {"。": ". ", "।": ". ", "！": "! ", "？": "? "}
)
_LATEX_STYLE = re.compile(r"\\(?:text|math)[a-z]*\{([^{}]*)\}")
_LATEX_SPACE = re.compile(r"(?<!\\)\\[,; ]")
_DECORATION = re.compile(r"\*\*(?:(?<!\d\*\*)|(?!\d))|__|`|\$|\\[$()\[\]]")  # In 2**3 the stars are a power.
_BULLET = re.compile(r"^[->] ")
_LETTER = re.compile(
    r"(?:(?i:option|choice|letter) )?[(\[{*_\"']{0,2}(?P<letter>[A-Za-z])(?![^\W_]|[_'\u2019]\w|\.[a-z]\.|-)"
    r"[)\]}*_\"']{0,2}(?P<rest>.*)"
)
# Words and signs that join two options, in English and in other widely used languages.
_CONJUNCTION = (
    r"(?:[,;/&+|~–]|[, (]{0,3}(?:\b(?:or|and|oder|und|ou|et|o|y|e|oppure|или|и)\b"
    r"|或[者是]?|还是|以?及|[和与と]|または|또는|أو))"
)
_ANOTHER_LETTER = re.compile(
    rf"\s*{_CONJUNCTION}{{1,3}}\s*(?i:option |选项)?[(\['\"]?(?!I [a-z])[A-Z](?![A-Za-z\d])"
    # In any other language: a clause of up to two lower-case words and a letter, unless it rules that letter out.
    r"|(?![, (]*(?:not|no|non|nicht|pas|не|over|rather|instead|like)\b|[, (]*(?:而?不是|而非))"
    r"[, (]*(?:(?:(?![A-Z])[^\W\d]){1,10}+ ?){0,2}[(\[]?[A-H][)\]]?(?:[.,;!?]|$)"
)
_ALTERNATIVE = re.compile(rf"\s*{_CONJUNCTION}{{1,3}}\s*(?P<text>.+)")
_REASON_FOLLOWS = re.compile(r",? (?:because|since|as|which)\b")
_NOT_CHOSEN = re.compile(r"\s*=| is (?:not|wrong|incorrect)\b")
_RETRACTION = re.compile(r"(?:not|neither|either|none|unknown|unclear)\b", re.IGNORECASE)
_CORRECTION = re.compile(
    r"(?i:\b(?:(?:wait|no|sorry|correction)[,:]|actually,?|i meant|on second thoughts?,?) +(?:it is |it's )?"
    r"|(?:不对|等等|抱歉),(?:应该)?是?)+"
    r"(?P<rest>[^.!?\n]{1,200})"
)
_LONE_LETTER = re.compile(r"\b(?!I[ '])[A-Z]\b", re.ASCII)
# "I choose B." and "Option B is correct."
_ENDORSEMENT = re.compile(
    r"\bI (?:choose|pick|select) (?:option )?\(?([A-Z])\)?(?=[.,]|$| because)"
    r"|(?:^|[.,] |\b(?:[Ss]o|[Oo]ption) )\(?([A-Z])\)? "
    r"is (?:correct|the (?:correct|right|best) \w+)(?=[.,]|$| because)",
    re.MULTILINE,
)
_VERB = re.compile(r"\b(?:is|are|would be|(?P<deduces>(?:should|must) be)) (?=(?P<rest>(?:(?:an?|the) )?(?P<bare>.*)))")
_CONCLUDING = re.compile(r"(?:so|thus|therefore|hence|in conclusion)\b")
# Words of negation or doubt. A clause that holds one does not commit to the option that it names.
_DOUBT = re.compile(
    r"\b(?:not|cannot|never|neither|nor|none|nothing|un(?:likely|clear|sure|certain|able)|impossible|doubt\w*|hard to"
    r"|if|whether|unless|assum\w+|suppos\w+|maybe|perhaps|possibl[ey]|may|might|guess\w*)\b|n['\u2019]t\b"
    r"|[不没错]|如果|假[设如]|是否|可能|也许|もし",
    re.IGNORECASE,
)
# Words that hedge, deny or quote. A conclusion with no answer label and no letter counts only if it has none of them.
_HEDGE = re.compile(
    r"\b(?:no|or|either|but|could|probably|likely|seems?|false|wrong|incorrect|asks?|asked|asking|question is"
    r"|says?|claims?|need to|let|decide|determine|check)\b|\A(?:which|what|why|how)\b"
)
_CLAUSE_BREAK = re.compile(r"[.,;:!?\n]|\b(?:so|thus|therefore|hence|then|and|but)\b", re.IGNORECASE)
_OPENING = re.compile(r"[*_ \n]{0,8}(?:the )?(?:final |correct )?", re.IGNORECASE)
_LISTED_OPTION = re.compile(r"^\W{0,3}(?:Option )?[A-Z][.):]", re.MULTILINE)
_TEXT_THEN_LETTER = re.compile(r"(?P<text>.+) \((?:option )?(?P<letter>[A-Z])\)\.?")
_SENTENCE_BREAK = re.compile(r"[.!?]\s+\S|\n")
_QUOTES = "\"'“”„«»「」『』"
_CLOSING_STOPS = ".!。！．।"
# Only this many characters after a cue are read, which keeps the time linear in the length of the reply.
_LONGEST_ANSWER = 1000


def read_answer(text: str, choices: Sequence[str], *, reasoned: bool, cut_off: bool = False) -> str | None:
    """The final answer: a letter if there are choices, or else text."""
    if reasoned and cut_off:  # The reasoning has reached no conclusion, whatever it weighed on the way.
        return None
    return extract_choice(text, choices) if choices else extract_answer(text, reasoned=reasoned)


def extract_choice(text: str, choices: Sequence[str]) -> str | None:
    """The letter of the option that a reply settles on, or None if it does not clearly name one."""
    options = {letter: comparable(str(choice)) for letter, choice in zip(LETTERS, choices, strict=False)}
    text = _ascii_punctuation(_plain(_with_labels(split_thoughts(text).reply))).strip()
    for cue in reversed(list(_CUE.finditer(text))):
        following = text[cue.end() : cue.end() + _LONGEST_ANSWER].strip()
        line, *others = following.split("\n", 2)
        statement = _BULLET.sub("", line).strip()
        if letter := _named_option(statement, options, may_go_on=True):
            starts_a_list = others and _named_option(others[0], options, may_go_on=False) not in (None, letter)
            if starts_a_list or (not cue["label"] and _is_doubted(text, cue.start())):
                return None
            return _as_corrected(letter, following, options)
        # "This answer is based on..." leaves an earlier answer standing. A later label or a doubt does not.
        if cue["label"] or cue["late_label"] or _RETRACTION.match(statement) or statement[:1].isupper():
            return None
    return _unlabelled_choice(text, options)


def extract_answer(text: str, *, reasoned: bool = False) -> str | None:
    """
    The answer to an open question: the last one that is stated, or else the whole reply.

    If `reasoned`, a reply of several sentences that states no answer has none.
    """
    spoken = split_thoughts(text).reply
    text = _with_labels(spoken)
    if cue := _final_cue(text):
        if not cue["label"] and _is_doubted(text, cue.start()):
            return None
        return _EXPLANATION.split(text[cue.end() :], maxsplit=1)[0].strip("*_ \r\n") or None
    return None if reasoned and _SENTENCE_BREAK.search(spoken) else spoken or None


def read_reference(text: str) -> str:
    """The right answer to an open question, read as a reply is. In chat data it often is a whole reply."""
    if text.startswith('{"') and text.endswith("}"):  # A JSON object's key "answer" is no label.
        return text
    return extract_answer(text) or text


def _final_cue(text: str) -> re.Match[str] | None:
    """The last label. A later "the answer is" replaces it only if it gives a new answer, and is no mere remark."""
    final, is_labelled = None, False
    for cue in _CUE.finditer(text):
        if cue["label"] or cue["late_label"]:
            final, is_labelled = cue, True
        elif (
            not (final and is_labelled)
            or _OPENING.fullmatch(text, final.end(), cue.start())
            or _REVISED_VALUE.match(text, cue.end())
            or text[max(cue.start() - 6, 0) : cue.start()].lower() == "final "
        ):
            final = cue
    return final


def _with_labels(text: str) -> str:
    """The text with every way of marking an answer, such as a box or a tag, rewritten as "Answer:"."""
    if "\\boxed" in text:
        pieces, unclosed = _BRACES.split(text), []
        for position in range(1, len(pieces), 2):
            if pieces[position] == "{" or pieces[position].startswith("\\boxed"):
                unclosed.append(position)
            elif pieces[position] == "}" and unclosed and pieces[opening := unclosed.pop()] != "{":
                is_empty = position == opening + 2 and not pieces[opening + 1].strip()
                pieces[opening], pieces[position] = ("", "") if is_empty else ("\nAnswer: ", f"{_CLOSED}\n")
        # Two boxes side by side are one answer, or "\boxed{2} or \boxed{3}" would be read as 3.
        text = _JOINED_BOXES.sub(r" \1 ", _REPEATED_BOX.sub("", "".join(pieces)))
    if any(map(text.lower().__contains__, _OTHER_WORDS)):  # This test is much faster than the patterns.
        text = _OTHER_CUE.sub(" answer is ", _OTHER_LABEL.sub(" Answer: ", text))
    return text.replace("<answer>", "\nAnswer: ").replace("</answer>", f"{_CLOSED}\n")


def _is_doubted(text: str, position: int) -> bool:
    """Whether the clause up to `position` takes back what follows, as in "I do not think the answer is B"."""
    before = _ascii_punctuation(text[max(position - 100, 0) : position])
    return bool(_DOUBT.search(_CLAUSE_BREAK.split(before)[-1]))


def _plain(text: str) -> str:
    if "\\" in text:
        text = _LATEX_SPACE.sub(" ", _LATEX_STYLE.sub(r"\1", text))
    return _DECORATION.sub("", text)


def _ascii_punctuation(text: str) -> str:
    return text if text.isascii() else text.translate(_TO_ASCII)


def clean_answer(text: str) -> str:
    """Without markup, the quotes around it and a closing stop."""
    text = _plain(unicodedata.normalize("NFC", text)).strip()
    return text.lstrip(_QUOTES).rstrip(_QUOTES + _CLOSING_STOPS).strip()


def comparable(text: str) -> str:
    """Equal for answers that differ only in case, spacing, markup, quotes, a closing stop or full-width forms."""
    return " ".join(_ascii_punctuation(clean_answer(text)).casefold().split())


def _as_corrected(letter: str, following: str, options: dict[str, str]) -> str | None:
    """A later "Wait, B" replaces the answer. A second thought that mentions another option leaves none."""
    answer: str | None = letter
    for correction in _CORRECTION.finditer(following):
        mentioned = set(_LONE_LETTER.findall(correction["rest"])) & options.keys()
        if mentioned - {answer} and comparable(correction[0]) not in options[letter]:
            answer = _named_option(correction["rest"].strip(), options, may_go_on=False)
    return answer


def _unlabelled_choice(text: str, options: dict[str, str]) -> str | None:
    """An option that is the whole reply or its first line, or the only one that it endorses or concludes with."""
    if len(text) < _LONGEST_ANSWER and (letter := _named_option(text, options, may_go_on=False)):
        return letter
    endorsements = ((found.start(found.lastindex or 0), found) for found in _ENDORSEMENT.finditer(text))
    endorsed = {found[1] or found[2] for position, found in endorsements if not _is_doubted(text, position)}
    first_line, _, others = text.partition("\n")
    if others and len(first_line) < _LONGEST_ANSWER and not _LISTED_OPTION.search(others):
        endorsed.add(_named_option(first_line.strip(), options, may_go_on=False))
    endorsed = endorsed & options.keys() or _concluded(text, options)
    return _as_corrected(endorsed.pop(), text, options) if len(endorsed) == 1 else None


def _concluded(text: str, options: dict[str, str]) -> set[str]:
    """The options that a finished, unhedged last sentence ends in, as in "So the missing colour is blue"."""
    *earlier, last = re.split(r"[.!?]\s+|\n", text[-_LONGEST_ANSWER:])
    sentence = comparable(last)
    if not text.endswith(".") or _DOUBT.search(sentence) or _HEDGE.search(sentence) or _LISTED_OPTION.search(text):
        return set()
    verbs = list(_VERB.finditer(sentence))
    # A deduction may name other options as its premises.
    deductions = [verb for verb in verbs if verb["deduces"]]
    for verb in verbs:
        if letters := {letter for letter, option in options.items() if option in (verb["rest"], verb["bare"])}:
            before = sentence[: verb.start()]
            others = (re.escape(option) for letter, option in options.items() if option and letter not in letters)
            names_others = any(re.search(rf"(?<!\w){option}(?!\w)", before) for option in others)
            # "The top one is blue." after other sentences only describes.
            concludes = not earlier or _CONCLUDING.match(sentence)
            return letters if deductions == [verb] or (concludes and not names_others) else set()
    return set()


def _named_option(statement: str, options: dict[str, str], may_go_on: bool) -> str | None:
    """The option that `statement` opens with, by letter or by text."""
    by_text = _option_with_text(statement, options, may_go_on)
    match = _LETTER.fullmatch(statement)
    if not match or match["letter"].upper() not in options:
        return by_text
    letter, rest = match["letter"].upper(), match["rest"]
    after_label = rest.lstrip(".,:)- ")
    if not after_label:
        return letter if match["letter"].isupper() else by_text or letter
    if by_text or match["letter"].islower():
        return by_text
    if comparable(after_label).strip("()") == options[letter].strip("()"):
        return letter
    if _option_with_text(after_label, options, may_go_on=False):  # The letter and the text disagree.
        return None
    # As in "B (green) or C".
    own_text, length = after_label.lstrip("("), len(options[letter])
    after_text = own_text[length:].lstrip(")") if own_text[:length].casefold() == options[letter] else ""
    if _NOT_CHOSEN.match(rest) or any(_adds_an_option(text, letter, options) for text in (rest, after_text)):
        return None
    is_a_word = letter in "AI" and statement.startswith(f"{letter} ") and not _REASON_FOLLOWS.match(rest)
    return letter if may_go_on and not (is_a_word and rest[1].isalnum()) else None


def _adds_an_option(text: str, letter: str, options: dict[str, str]) -> bool:
    """Whether the text after the option `letter` goes on to a second one, as "or C" and "or green" do."""
    if _ANOTHER_LETTER.match(text):
        return True
    alternative = _ALTERNATIVE.match(text)
    return bool(alternative and _option_with_text(alternative["text"], options, may_go_on=True) not in (None, letter))


def _option_with_text(statement: str, options: dict[str, str], may_go_on: bool) -> str | None:
    labelled = _TEXT_THEN_LETTER.fullmatch(statement)
    if labelled and options.get(labelled["letter"]) == comparable(labelled["text"]):
        return labelled["letter"]
    sentence = _SENTENCE_BREAK.split(statement)[0]
    readings = [statement, sentence, _REASON_FOLLOWS.split(sentence)[0]] if may_go_on else [statement]
    for reading in map(comparable, dict.fromkeys(readings)):
        if letters := [letter for letter, option in options.items() if option and option == reading]:
            return letters[0] if len(letters) == 1 else None
    return None
