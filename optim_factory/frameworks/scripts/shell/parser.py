"""Reads a bash script into a tree."""

from __future__ import annotations

import bisect
import contextlib
import functools
import re
from collections.abc import Callable

from optim_factory.frameworks.scripts.shell import syntax
from optim_factory.frameworks.scripts.shell.syntax import NAME, Node, Part, Quoted, Unreadable, Word
from optim_factory.frameworks.scripts.shell.trace import Guard
from optim_factory.frameworks.scripts.shell.unknowns import Unknown

_WORD_ENDS = " \t\n;&|<>()"
_END = r"(?![^ \t\n;&|<>()])"
_PLAIN = r"[^\\'\"$` \t\n;&|<>()\[\]}]+"
_PLACEHOLDER = r"<[^\s<>(&$\"'][^<>\n\"']{0,200}(?<! )>"  # As in `<your path>`.
_WORD_START = rf"[^ \t\n;&|<>()]|[<>]\(|{_PLACEHOLDER}"
_CLOSER = rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;|;&|\Z"
_KEYWORD = rf"(?:if|case|for|while|until|\{{|\[\[){_END}|\(\(?"
_FUNCTION = r"function[ \t]+([\w.:-]+)(?:[ \t]*\([ \t]*\))?|([\w.:-]{1,200})[ \t]*\([ \t]*\)"
_REDIRECTION = (
    rf"(?!{_PLACEHOLDER})(?:\{{{NAME}\}}|[0-9]{{0,3}})(?:<<<|<<-?|>>|[<>]&|>\||<>|[<>](?!\())|&>>?"
)
_COMMENT_OR_FLAG = re.compile(r"(?<!\S)#.*|(?<![\w-])--(\w[\w.-]*)(?=(.{0,80}))")
_compiled = functools.cache(re.compile)  # The cache of `re` itself is slower.


def parse(text: str, name: str, guard: Guard, *, numbered: bool = False) -> list[Node]:
    """The commands in `text`, up to any syntax error. Only a file's text is `numbered` by line."""
    parser, nodes = _Parser(text, name, guard, numbered), list[Node]()
    try:
        while (node := parser.statement()) is not None:
            nodes.append(node)
            if parser.peek(r"[ \t]*(#|\n|\Z)"):
                nodes.append(syntax.EndOfLine())
        if not parser.peek(r"\Z"):
            raise parser.error()
    except Unreadable as error:
        nodes.append(error)
    return nodes


def _negated(node: Node) -> Node:
    return syntax.If([(node, False)], True)


class _Parser:
    def __init__(self, text: str, name: str, guard: Guard, numbered: bool = False) -> None:
        self._text, self._name, self._guard, self._at = text, name, guard, 0
        self._breaks = [match.start() for match in re.finditer("\n", text)] if numbered else None
        self._pending: list[tuple[str, str, syntax.Command]] = []
        """The here-documents that start after this line: operator, closing word and command."""

    def peek(self, pattern: str) -> re.Match[str] | None:
        return _compiled(pattern).match(self._text, self._at)

    def error(self, problem: str = "", at: int | None = None) -> Unreadable:
        found = self.peek(r"\S{1,20}")
        problem = problem or (f"unexpected {found[0]!r}" if found else "something is unfinished")
        fix = "Check the quotes and the brackets, here and above."
        return Unreadable(f"not valid shell ({problem})", fix=fix, source=self._place(at))

    def _place(self, at: int | None = None) -> str:
        line = bisect.bisect_left(self._breaks or [], self._at if at is None else at) + 1
        return self._name if self._breaks is None else f"{self._name}, line {line}"

    def _unread(self, start: int) -> Unknown:
        """Stands for the text from `start` to here."""
        return Unknown(self._place(start), f"{self._text[start : self._at]:.60}, which is not read")

    def _take(self, pattern: str) -> str:
        """Moves past `pattern`, and returns what it matched."""
        text = match[0] if (match := self.peek(pattern)) else ""
        self._at += len(text)
        return text

    def _skip_blanks(self) -> None:
        self._take(r"(?:[ \t]+|\\\n)*(?:#.*)?")

    def _skip_lines(self) -> None:
        self._skip_blanks()
        while self._take("\n"):
            for operator, ending, command in self._pending:
                command.here_documents.append(self._here_document(operator, ending))
            self._pending = []
            self._take(r"[ \t\n]*")
            self._skip_blanks()

    def _accept(self, keyword: str) -> bool:
        self._skip_lines()
        return bool(self._take(re.escape(keyword) + ("" if keyword in "()" else _END)))

    def _expect(self, keyword: str) -> None:
        if not self._accept(keyword):
            raise self.error(f"expected {keyword!r}")

    # Commands

    def statement(self) -> Node | None:
        """The next command, or None before a closing word or bracket."""
        self._skip_lines()
        if self.peek(_CLOSER):
            return None
        node = self._chain(self._pipeline, r"&&|\|\|")
        return [syntax.Subshell(node), True] if self._take(r"&|;(?![;&])") == "&" else node

    def _block(self, closer: str = "") -> Node:
        with self._guard.nested():
            nodes = list(iter(self.statement, None))
        if closer:
            self._expect(closer)
        return nodes

    def _chain(self, operand: Callable[[], Node], operators: str) -> Node:
        first, rest = operand(), []
        while operator := self._take(operators):
            self._skip_lines()
            rest.append((operator, operand()))
        return syntax.Chain(first, rest) if rest else first

    def _pipeline(self) -> Node:
        self._take(r"time[ \t]+(?:-p[ \t]+)?")
        is_negated = self._take(r"![ \t]+")
        node, piped = self._command(), []
        while self._take(r"\|(?!\|)&?"):
            self._skip_lines()
            piped.append(syntax.Subshell(node, is_piped=True))
            node = self._command()
        if piped:  # Under `pipefail`, any of the commands may give the status.
            node = [*piped, syntax.Subshell(node), Unknown(self._place(), "a pipeline's status")]
        return _negated(node) if is_negated else node

    def _command(self) -> Node:
        self._take(r"time[ \t]+(?:-p[ \t]+)?")
        if header := self.peek(_FUNCTION):
            self._at = header.end()
            self._skip_lines()
            with self._guard.nested():
                return syntax.Function(header[1] or header[2], self._command())
        command = syntax.Command.at(self._place())
        if not (keyword := self._take(_KEYWORD)):
            return self._simple(command)
        node = self._compound(keyword, command.place)
        while self._redirection(command):
            pass
        is_redirected = command.outputs or command.inputs or command.here_documents
        return syntax.Chain(command, [("&&", node)]) if is_redirected or self._pending else node

    def _compound(self, keyword: str, place: str) -> Node:
        match keyword:
            case "if":
                branches = [(self._block("then"), self._block())]
                while self._accept("elif"):
                    branches.append((self._block("then"), self._block()))
                self._accept("else")
                return syntax.If(branches, self._block("fi"))
            case "case":
                return self._case(place)
            case "for":
                return self._for(place)
            case "while":
                return syntax.While(self._block("do"), self._block("done"))
            case "until":
                return syntax.While(_negated(self._block("do")), self._block("done"))
            case "[[":
                return self._condition("]]")
            case "((":
                return syntax.Arithmetic(place, self._expression("))"))
            case "(":
                return syntax.Subshell(self._block(")"))
        return self._block("}")

    def _case(self, place: str) -> Node:
        # The subject is expanded only once, into a variable that no script can name.
        assignment = syntax.Assignment("case subject", None, False, self._required_word())
        subject, branches = (syntax.Parameter(place, assignment.name),), []
        self._expect("in")
        while not self._accept("esac"):
            self._take(r"\(")
            patterns = [self._required_word()]
            while self._take(r"\|"):
                patterns.append(self._required_word())
            self._expect(")")
            body = self._block()
            branches += [(syntax.Test(place, [subject, ("==",), each]), body) for each in patterns]
            if self._take(";;?&|;;").endswith("&"):
                fix = "End the branch with ;; instead."
                raise Unreadable("a case that falls through is not read", fix=fix, source=place)
        return [
            syntax.Command.at(place)._replace(assignments=[assignment]),
            syntax.If([*branches], []),
        ]

    def _for(self, place: str) -> Node:
        self._skip_blanks()
        if self._take(r"\(\("):
            clauses = [syntax.Arithmetic(place, self._expression(end)) for end in (";", ";", "))")]
            return [clauses[0], syntax.While(clauses[1], self._loop_body(), step=clauses[2])]
        name = self._take(NAME)
        items: list[Word] = [(Quoted((syntax.Parameter(place, "@"),)),)]
        if self._accept("in"):
            items = list(iter(self._next_word, None))
        return syntax.For(place, name, items, self._loop_body())

    def _loop_body(self) -> Node:
        self._take(r"[ \t]*;")
        self._expect("do")
        return self._block("done")

    def _condition(self, closer: str) -> Node:
        """The tests in `[[ ... ]]`, where `&&` binds more tightly than `||`."""
        with self._guard.nested():
            node = self._chain(lambda: self._chain(self._test, "&&"), r"\|\|")
        self._expect(closer)
        return node

    def _test(self) -> Node:
        if self._accept("!"):
            with self._guard.nested():
                return _negated(self._test())
        node: Node = self._condition(")") if self._accept("(") else self._comparison()
        self._skip_lines()
        return node

    def _comparison(self) -> Node:
        test = syntax.Test(self._place(), [])
        while not self.peek(rf"&&|\|\||\)|\]\]{_END}"):
            if test.words[-1:] == [("=~",)]:
                regex = self.word(" \t\n")
                if regex[-1:] == (")",) and regex.count(")") > regex.count("("):
                    regex, self._at = regex[:-1], self._at - 1  # That bracket closes a group.
                test.words.append(regex)
            else:
                test.words.append(tuple(self._take("[<>]")) or self._required_word())
            self._guard.spend(1)
            self._skip_lines()
        return test

    def _simple(self, command: syntax.Command) -> Node:
        start = self._at
        while True:
            if self._redirection(command):
                continue
            declares = any(command.words[:1] == [(name,)] for name in syntax.DECLARERS)
            if (declares or not command.words) and (assignment := self._assignment(NAME)):
                (command.declared if declares else command.assignments).append(assignment)
            elif word := self._next_word():
                command.words.append(word)
                command = command._replace(has_late_words=bool(command.declared))
            else:
                break
        if self._at == start or self.peek(r"\("):
            raise self.error()
        for found in _COMMENT_OR_FLAG.finditer(self._text, start, self._at):
            if found[1] and self._breaks is not None:
                self._guard.spend(1)
                place = self._place(found.start())
                command.mentions.append(syntax.Mention(found[1], place, found[2]))
        return command

    def _redirection(self, command: syntax.Command) -> bool:
        self._skip_blanks()
        if not (operator := self._take(_REDIRECTION)):
            return False
        start, target = self._at, self._required_word()
        if operator.lstrip("0123456789") in ("<<", "<<-"):
            self._pending.append((operator, self._text[start : self._at].split()[0], command))
        else:
            (command.inputs if "<" in operator else command.outputs).append((operator, target))
        if operator[0] == "{" or re.match(r"\d+<<", operator):
            command.inputs.append((operator, ()))
        return True

    def _assignment(self, name_pattern: str) -> syntax.Assignment | None:
        if not self.peek(rf"{name_pattern}(?:\[.{{1,200}}?\])?\+?="):
            return None
        name = self._take(name_pattern)
        subscript = self._expression("]") if self._take(r"\[") else None
        appends = self._take(r"\+?=") == "+="
        if not self._take(r"\("):
            return syntax.Assignment(name, subscript, appends, self.word())
        items: list[Word | syntax.Assignment] = []
        with self._guard.nested():
            while not self._accept(")"):
                items.append(self._assignment(r"(?=\[)") or self._required_word())
        return syntax.Assignment(name, subscript, appends, items)

    # Words

    def _next_word(self) -> Word | None:
        self._skip_blanks()
        return self.word() if self.peek(_WORD_START) else None

    def _required_word(self) -> Word:
        if (word := self._next_word()) is None:
            raise self.error()
        self._skip_blanks()
        return word

    def word(self, ends: str = _WORD_ENDS, *, quoted: bool = False) -> Word:
        """The parts up to one of the characters `ends`. Without any, it reads a here-document."""
        parts: list[Part] = []
        while (start := self._at) < len(self._text):
            self._guard.spend(1)
            has_tildes = ends in (_WORD_ENDS, "}") and not quoted
            if has_tildes and not parts and self._take(rf"~(?=/|{_END})"):
                parts.append(Quoted((syntax.Parameter(self._place(), "HOME"),)))
            elif plain := self._take(_PLAIN if ends else r'[^\\$`]+|\\"'):
                is_home = has_tildes and (":~" in plain or (plain[0] == "~" and not parts))
                parts.append(self._unread(start) if is_home else plain)
            elif ends == _WORD_ENDS and (opener := self._take(rf"{_PLACEHOLDER}|[<>]\(")):
                if opener.endswith("("):
                    self._block(")")
                parts.append(self._unread(start))
            elif self._text[start] in ends:
                break
            elif quoted and (blanks := self._take(r"[ \t\n]+")):
                parts.append(blanks)
            elif not self._take(r"\\(\n|\Z)"):
                parts.append(self._special(start, quoted))
        return tuple(parts)

    def _expression(self, closer: str) -> Word:
        """Arithmetic, up to and past `closer`."""
        parts: list[Part] = []
        start, depth = self._at, 0
        with self._guard.nested():
            while True:
                parts += self.word("()[]" + closer[0], quoted=closer != "]")
                if not depth and self._take(re.escape(closer)):
                    return tuple(parts)
                bracket = self._take(r"[][()]")
                depth += 1 if bracket in "([" else -1
                if not bracket or depth < 0:
                    raise self.error(f"no closing {closer}", start)
                parts.append(bracket)

    def _here_document(self, operator: str, ending: str) -> Word:
        place, bare, lines = self._place(), re.sub(r"['\"\\]", "", ending), []
        while line := self._take(r".*\n?"):
            line = line.lstrip("\t") if operator.endswith("-") else line
            if line.removesuffix("\n") == bare:
                break
            lines.append(line)
        if bare != ending:
            return ("".join(lines),)
        with contextlib.suppress(Unreadable):  # Scripts also use here-documents as block comments.
            return _Parser("".join(lines), place, self._guard).word("", quoted=True)
        return (Unknown(place, "a here-document, which is not read"),)

    def _special(self, start: int, quoted: bool) -> Part:
        """An escape, a quotation, an expansion, or else one plain character."""
        place = self._place(start)
        dollar_quote = "" if quoted else self._take(r"\$['\"]")
        match opener := dollar_quote or self._take(r"(?s)\$\(\(|\$[(\[{]|."):
            case "\\" if escaped := self._take(r'[$`"\\]' if quoted else "."):
                return Quoted((escaped,))
            case "'" if not quoted:
                return Quoted((self._until("'", start, r"[^']*"),))
            case "$'":
                text = self._until("'", start, r"(?s)[^'\\]*(?:\\.[^'\\]*)*")
                text = text.replace("\\n", "\n").replace("\\t", "\t")
                return self._unread(start) if "\\" in text else Quoted((text,))
            case '"' | '$"':
                with self._guard.nested():
                    word = self.word('"', quoted=True)
                self._until('"', start)
                return Quoted(word)
            case "`":
                text = self._until("`", start, r"(?s)[^`\\]*(?:\\.[^`\\]*)*")
                with self._guard.nested():
                    body = parse(re.sub(r"\\([$`\\])", r"\1", text), place, self._guard)
                is_broken = any(isinstance(node, Unreadable) for node in body)
                return self._unread(start) if is_broken else syntax.Subshell(body)
            case "$((" | "$[":
                return syntax.Arithmetic(place, self._expression("]" if opener == "$[" else "))"))
            case "$(":
                return syntax.Subshell(self._block(")"))
            case "${":
                with self._guard.nested():
                    return self._braces(start, quoted)
            case "$" if name := self._take(rf"{NAME}(?:\\\n\w+)*|[0-9@*#?$!-]"):
                return syntax.Parameter(place, name.replace("\\\n", ""))
        return opener

    def _until(self, closer: str, start: int, pattern: str = "") -> str:
        text = self._take(pattern)
        if not self._take(re.escape(closer)):
            raise self.error(f"no closing {closer}", start)
        return text

    def _braces(self, start: int, quoted: bool) -> Part:
        prefix = self._take(r"[#!](?=[\w@])")
        name = self._take(rf"{NAME}|[0-9]{{1,4}}|[@*#?$!-]")
        subscript = self._expression("]") if self._take(r"\[") else None
        operator = self._take(r":?[-=+?]|##?|%%?|//?|\^\^|,,|:")
        operand = self.word("}", quoted=quoted and operator.endswith(("-", "=", "+", "?")))
        self._until("}", start)
        # As in `${#A:-0}`, `${!A[0]}` and `${##}`.
        is_mixed = (operator and (prefix == "#" or name == "#")) or (
            operator == ":" and not operand
        )
        is_indirect = (
            prefix == "!" and subscript and (operator or subscript not in syntax.ALL_ITEMS)
        )
        sets_no_name = "=" in operator and (prefix or subscript or not name.isidentifier())
        if not name or (operand and not operator) or is_mixed or is_indirect or sets_no_name:
            text, unknown = self._text[start : self._at], self._unread(start)
            unknown = unknown._replace(is_spread="@" in text)
            if re.fullmatch(rf"\$\{{(\w+(\[[@*]\])?([,^~]|@[QUuL])|!{NAME}[@*]|#\*)\}}", text):
                return unknown
            return syntax.Unread(unknown, only_fails=not re.search(r"[=@[(]|\+\+|--", text))
        return syntax.Parameter(self._place(start), name, subscript, prefix, operator, operand)
