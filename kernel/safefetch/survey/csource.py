"""The functions of a kernel source file, as lists of calls, stores and loops.

Nothing is preprocessed, so every configuration's code is seen. Places are byte offsets.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import tree_sitter_c
from tree_sitter import Language, Node, Parser

PARSER = Parser(Language(tree_sitter_c.language()))

# The grammar knows no __user, so a qualifier that it does know stands for it.
USER = "__restrict__"
EACH = "__each"
# What makes the kernel's dialect plain C.
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\b__user\b", USER),
        (r"\b__(force|iomem|rcu|percpu|init|exit|maybe_unused|always_unused|must_check)\b", ""),
        (r"\b(__(weak|cold|always_inline|noclone|sched|bpf_kfunc)|noinline\w*|asmlinkage|notrace)\b", ""),
        (r"\b__(free|acquires|releases|must_hold)\([^()]*\)", ""),
        (r"\bFNAME\((\w+)\)", r"\1"),
        (r"(?m)^([ \t]+)\w*for_?each\w*\s*\(", rf"\1while ({EACH}, "),
        (r"(?m)^([ \t]+)scoped_(\w+)\s*\(", r"\1if (scoped_\2, "),
    ]
]
SYSCALL = re.compile(r"(?m)^(?:COMPAT_)?SYSCALL_DEFINE\d\((\w+)([^{;]*?)\)\s*\{")
MACRO = re.compile(r"(?m)^#\s*define\s+(\w+)\(([^)]*)\)((?:.*\\\n)*.*)")
# In the kernel's style, only the end of a definition has a brace in the first column.
DEFINITION = re.compile(r"(?m)^[A-Za-z_][^;{}#]*?\)\s*\{\n(?:(?:[^}\n].*)?\n)*?\}")
COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|/\*.*?\*/|//[^\n]*', re.DOTALL)
# Macros that evaluate their arguments again and again.
LOOP_MACRO = re.compile(r"_*s?wait_(var_)?event\w*|\w*poll_timeout\w*|wait_for|spin_until_cond")
# Calls whose result depends only on their arguments.
CONVERSIONS = {"u64_to_user_ptr", "compat_ptr", "untagged_addr", "mask_user_address", "offsetof"}


@dataclass(frozen=True)
class Value:
    """An expression: its text, and the variables and members that it is made from."""

    text: str
    paths: frozenset[str]
    opaque: bool  # it calls a function, and so may differ each time


@dataclass(frozen=True)
class Call:
    at: int
    name: str
    args: list[Value]


@dataclass(frozen=True)
class Store:
    at: int
    path: str
    value: Value | None  # None if it is a step, such as ++, or is unknown


@dataclass
class Function:
    file: str
    name: str
    is_local: bool
    text: str
    params: list[str]
    calls: list[Call] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    loops: list[range] = field(default_factory=list)


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def path_of(node: Node) -> str:
    """`a->b[i].c` is a.b.c, and `*p` is p."""
    if node.type == "identifier":
        return text_of(node)
    inner = node.child_by_field_name("argument") or node.child_by_field_name("declarator")
    inner = inner or next(iter(node.named_children), None)
    base = path_of(inner) if inner else ""
    member = node.child_by_field_name("field")
    return f"{base}.{text_of(member)}" if member else base


def value_of(node: Node) -> Value:
    paths, opaque, todo = set(), False, [node]
    while todo:
        part = todo.pop()
        if part.type == "identifier":
            paths.add(text_of(part))
        elif part.type == "field_expression" and not re.search(r"[(\[]", text_of(part)):
            paths.add(path_of(part))
        elif part.type == "call_expression":
            opaque |= text_of(part.children[0]) not in CONVERSIONS
            todo += part.children[1:]
        elif part.type != "sizeof_expression":
            todo += part.named_children
    return Value(" ".join(text_of(node).split()), frozenset(paths), opaque)


def walk(node: Node) -> Iterator[Node]:
    todo = [node]
    while todo:
        node = todo.pop()
        yield node
        todo += reversed(node.named_children)


def add_call(function: Function, node: Node) -> None:
    name, args = text_of(node.children[0]), node.children[1].named_children
    function.calls.append(Call(node.start_byte, name, [value_of(arg) for arg in args]))
    if LOOP_MACRO.fullmatch(name):
        function.loops.append(range(node.start_byte, node.end_byte))
        # read_poll_timeout(op, value, condition, sleep, timeout, sleep first, arguments...)
        if args and args[0].type == "identifier":
            rest = [value_of(arg) for arg in args[6:] or args[1:2]]
            function.calls.append(Call(node.start_byte, text_of(args[0]), rest))
    for index, arg in enumerate(args):
        is_result = index == 0 and ("get_user" in name or "from_user" in name)
        if is_result or (text_of(arg).startswith("&") and "user" not in name):
            function.stores.append(Store(arg.start_byte, path_of(arg), None))


def add_loop(function: Function, node: Node) -> None:
    condition = node.child_by_field_name("condition")
    if condition and text_of(condition) == "(0)":
        return
    start = node.child_by_field_name("initializer")
    function.loops.append(range(start.end_byte if start else node.start_byte, node.end_byte))
    if condition and EACH in text_of(condition):
        function.stores += [Store(node.start_byte, p, None) for p in value_of(condition).paths]


def parse_function(file: str, text: str, is_local: bool) -> Function | None:
    root = PARSER.parse(text.encode()).root_node
    head = next((node for node in walk(root) if node.type == "function_declarator"), None)
    if head is None:
        return None
    declared = [p.child_by_field_name("declarator") for p in head.children[1].named_children]
    params = [next((text_of(n) for n in walk(d) if n.type == "identifier"), "") if d else ""
              for d in declared]
    function = Function(file, text_of(head.children[0]), is_local, text, params)

    labels: dict[str, int] = {}
    for node in walk(root):
        if node.type == "call_expression":
            add_call(function, node)
        elif node.type in ("assignment_expression", "init_declarator"):
            left, operator, right = node.children[0], node.children[1], node.children[-1]
            value = value_of(right) if operator.type == "=" else None
            function.stores.append(Store(node.start_byte, path_of(left), value))
        elif node.type == "update_expression":
            function.stores.append(Store(node.start_byte, path_of(node), None))
        elif node.type in ("for_statement", "while_statement", "do_statement"):
            add_loop(function, node)
        elif node.type == "labeled_statement":
            labels[text_of(node.children[0])] = node.start_byte
        elif node.type == "goto_statement" and text_of(node.children[1]) in labels:
            function.loops.append(range(labels[text_of(node.children[1])], node.end_byte))
    return function


def as_function(call: re.Match[str]) -> str:
    words = call[2].split(",")[1:]
    params = ", ".join(f"{kind} {name}" for kind, name in zip(words[::2], words[1::2]))
    return f"long sys_{call[1]}({params})\n{{"


def definitions(source: str) -> Iterator[tuple[str, bool]]:
    """The text of each function, and of each macro made into one, and whether it is local."""
    source = COMMENT.sub(lambda found: '""' if found[0][0] == '"' else "", source)
    for name, params, body in MACRO.findall(source):
        typed = ", ".join(f"int {param}" for param in re.findall(r"\w+", params))
        yield f"void {name}({typed})\n{{\n" + body.replace("\\\n", "\n") + ";\n}", True
    for found in DEFINITION.finditer(SYSCALL.sub(as_function, MACRO.sub("", source))):
        yield found[0], "static" in found[0].partition("(")[0]


def plain(text: str) -> str:
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    return text
