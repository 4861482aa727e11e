"""Reads the commands of a bash script into a tree."""

from __future__ import annotations

import re

from optim_factory.config.tree import SizeGuard
from optim_factory.frameworks.scripts.shell import syntax
from optim_factory.frameworks.scripts.shell.scanner import NAME, BadSyntax, Scanner
from optim_factory.frameworks.scripts.shell.syntax import Assignment, Block, Mention, Node, Word

DECLARERS = ("export", "local", "declare", "typeset", "readonly")

_END = r"(?![^ \t\n;&|<>()])"
_CLOSER = rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;|;&|\Z"
_KEYWORD = rf"(?:if|case|for|while|until|function|\{{|\[\[){_END}|\(\(?"
_REDIRECTION = r"[0-9]{0,3}(?:<<<|<<-?|>>|[<>]&|>\||<>|[<>](?!\())|&>>?"
_COMMENT_OR_FLAG = re.compile(r"(?<!\S)#.*|(?<![\w-])--(\w[\w.-]*)(?=(.{0,80}))")


def parse(text: str, name: str, guard: SizeGuard, *, numbered: bool = True) -> Block:
    """The commands in `text`. A syntax error ends the list, as a `Broken` node."""
    parser = _Parser(text, name, guard, 0, numbered)
    nodes: list[Node] = []
    try:
        while node := parser.statement():
            nodes.append(node)
        if parser.at < len(text):
            raise parser.unexpected()
    except BadSyntax as error:
        nodes.append(syntax.Broken(error))
    return Block(nodes)


class _Parser(Scanner):
    _heredocs: tuple[tuple[str, str, list[Word]], ...] = ()
    """The here-documents that start after this line: operator, closing word, list for the text."""

    def block(self) -> Node:
        with self.nested():
            return Block(list(iter(self.statement, None)))

    def statement(self) -> Node | None:
        self._skip_lines()
        if self.peek(_CLOSER):
            return None
        node, rest = self._pipeline(), []
        while operator := self.take(r"&&|\|\|"):
            self._skip_lines()
            rest.append((operator, self._pipeline()))
        node = syntax.Chain(node, rest) if rest else node
        return syntax.Subshell(node) if self.take(r"&|;(?![;&])") == "&" else node

    def unexpected(self) -> BadSyntax:
        found = self.peek(r"\S{1,20}")
        return self.error(f"unexpected {found[0]!r}" if found else "something is left unfinished")

    def _skip_blanks(self) -> None:
        self.take(r"(?:[ \t]+|\\\n)*(?:#.*)?")

    def _skip_lines(self) -> None:
        self._skip_blanks()
        while self.take("\n"):
            for operator, ending, inputs in self._heredocs:
                inputs.append(self._heredoc(operator, ending))
            self._heredocs = ()
            self.take(r"[ \t\n]*")
            self._skip_blanks()

    def _heredoc(self, operator: str, ending: str) -> Word:
        place, bare, lines = self.place(), re.sub(r"['\"\\]", "", ending), []
        while line := self.take(r".*\n?"):
            line = line.lstrip("\t") if operator.endswith("-") else line
            if line.removesuffix("\n") == bare:
                break
            lines.append(line)
        if bare != ending:
            return ("".join(lines),)
        try:
            return _Parser("".join(lines), place, self._guard, self._depth, False).document()
        except BadSyntax:  # Scripts also use here-documents as block comments.
            return (syntax.Unread(place, "a here-document"),)

    def _accept(self, keyword: str) -> bool:
        self._skip_lines()
        return bool(self.take(re.escape(keyword) + ("" if keyword == ")" else _END)))

    def _expect(self, keyword: str) -> None:
        if not self._accept(keyword):
            raise self.error(f"expected {keyword!r}")

    def _block_until(self, keyword: str) -> Node:
        body = self.block()
        self._expect(keyword)
        return body

    def _required_word(self) -> Word:
        self._skip_blanks()
        if not self.at_word():
            raise self.unexpected()
        word = self.word()
        self._skip_blanks()
        return word

    def _pipeline(self) -> Node:
        is_negated = self.take(r"![ \t]+")
        stages = [self._command()]
        while self.take(r"\|(?!\|)&?"):
            self._skip_lines()
            stages.append(self._command())
        node = syntax.Pipeline(stages) if len(stages) > 1 else stages[0]
        return syntax.Not(node) if is_negated else node

    def _command(self) -> Node:
        self.take(r"time[ \t]+")
        if header := self.take(r"[\w.:-]{1,200}[ \t]*\([ \t]*\)"):
            return self._function(header.partition("(")[0].strip())
        place = self.place()
        if not (keyword := self.take(_KEYWORD)):
            return self._simple()
        node = self._compound(keyword, place)
        self._skip_blanks()
        around = syntax.Command(place, [], [], [], [], [])
        while self._redirection(around):
            pass
        return Block([around, node]) if around.outputs else node

    def _compound(self, keyword: str, place: str) -> Node:
        self._skip_blanks()
        match keyword:
            case "if":
                return self._if()
            case "case":
                return self._case(place)
            case "for":
                return self._for(place)
            case "while" | "until":
                test = self._block_until("do")
                test = test if keyword == "while" else syntax.Not(test)
                return syntax.While(test, self._block_until("done"), Block([]))
            case "function":
                name = self.take(r"[\w.:-]+")
                self.take(r"[ \t]*\([ \t]*\)")
                return self._function(name)
            case "[[":
                return self._test(place)
            case "((":
                return syntax.Arithmetic(place, self.expression("))"))
            case "(":
                return syntax.Subshell(self._block_until(")"))
        return self._block_until("}")

    def _function(self, name: str) -> Node:
        self._skip_lines()
        with self.nested():
            return syntax.Function(name, self._command())

    def _if(self) -> Node:
        branches = [(self._block_until("then"), self.block())]
        while self._accept("elif"):
            branches.append((self._block_until("then"), self.block()))
        self._accept("else")
        return syntax.If(branches, self._block_until("fi"))

    def _case(self, place: str) -> Node:
        subject, arms = self._required_word(), []
        self._expect("in")
        while not self._accept("esac"):
            self.take(r"\(")
            patterns = [self._required_word()]
            while self.take(r"\|"):
                patterns.append(self._required_word())
            self._expect(")")
            arms.append((patterns, self.block()))
            if self.peek(";;?&"):
                fix = "End the branch with ;; instead."
                raise BadSyntax("a case that falls through is not read", fix=fix, source=place)
            self.take(";;")
        return syntax.Case(place, subject, arms)

    def _for(self, place: str) -> Node:
        if self.take(r"\(\("):
            clauses: list[list[syntax.Part]] = [[]]
            for part in self.expression("))"):
                if part == ";":
                    clauses.append([])
                else:
                    clauses[-1].append(part)
            if len(clauses) != 3:
                raise self.error("a counting loop has three clauses")
            first, test, step = (syntax.Arithmetic(place, tuple(parts)) for parts in clauses)
            return Block([first, syntax.While(test, self._loop_body(), step)])
        name = self.take(NAME)
        items: list[Word] = [(syntax.Quoted((syntax.Parameter(place, "@"),)),)]
        if self._accept("in"):
            items = []
            self._skip_blanks()
            while self.at_word():
                items.append(self._required_word())
        return syntax.For(place, name, items, self._loop_body())

    def _loop_body(self) -> Node:
        self.take(r"[ \t]*;")
        self._expect("do")
        return self._block_until("done")

    def _test(self, place: str) -> Node:
        words: list[Word] = []
        while not self._accept("]]"):
            if words[-1:] == [("=~",)]:
                words.append(self.word(" \t\n"))
            elif operator := self.take(r"&&|\|\||[()<>]"):
                self._guard.count(1, 0)
                words.append((operator,))
            else:
                words.append(self._required_word())
        return syntax.Test(place, words)

    def _simple(self) -> Node:
        start, command = self.at, syntax.Command(self.place(), [], [], [], [], [])
        while True:
            self._skip_blanks()
            declares = any(command.words[:1] == [(name,)] for name in DECLARERS)
            if self._redirection(command):
                continue
            if (declares or not command.words) and (assignment := self._assignment(NAME)):
                (command.words if declares else command.assignments).append(assignment)
            elif self.at_word():
                if word := self.word():
                    command.words.append(word)
            else:
                break
        if self.at == start or self.peek(r"\("):
            raise self.unexpected()
        if self._breaks is not None:
            for found in _COMMENT_OR_FLAG.finditer(self.text, start, self.at):
                if found[1]:
                    self._guard.count(1, 0)
                    mention = Mention(self.place(found.start()), found[2])
                    command.mentions.append((found[1], mention))
        return command

    def _redirection(self, command: syntax.Command) -> bool:
        if self.peek("<(?!<)") and self.at_word():
            return False
        if not (operator := self.take(_REDIRECTION)):
            return False
        start, target = self.at, self._required_word()
        if operator.lstrip("0123456789") in ("<<", "<<-"):
            self._guard.count(len(self._heredocs), 0)
            ending = self.text[start : self.at].split()[0]
            self._heredocs += ((operator, ending, command.inputs),)
        elif ">" in operator:
            command.outputs.append((operator, target))
        return True

    def _assignment(self, name_pattern: str) -> Assignment | None:
        if not self.peek(rf"{name_pattern}(?:\[.{{1,200}}?\])?\+?="):
            return None
        name = self.take(name_pattern)
        subscript = self.expression("]") if self.take(r"\[") else None
        appends = self.take(r"\+?=") == "+="
        if not self.take(r"\("):
            return Assignment(name, subscript, appends, self.word())
        items: list[Word | Assignment] = []
        with self.nested():
            while not self._accept(")"):
                items.append(self._assignment(r"(?=\[)") or self._required_word())
        return Assignment(name, subscript, appends, items)
