"""Parsing a descriptor safely, and validating it against the schema."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from lxml import etree

from tmjax.io.xml_format import BASIS_NAMESPACE, MAP_NAMESPACE, DescriptorError

MAX_BYTES = 10_000_000

_SCHEMA = str(Path(__file__).parent / "schema" / "descriptor.xsd")
_MOST_EXPLAINED_BYTES = 500_000


def parse(content: bytes | str) -> Any:
    """The root element of a valid descriptor, with the white space around every value removed."""
    if len(content) > MAX_BYTES:
        raise DescriptorError(f"it is larger than {MAX_BYTES:,} bytes, which is the limit for a descriptor.")
    parser = etree.XMLParser(
        encoding="utf-8" if isinstance(content, str) else None,
        resolve_entities=False,
        no_network=True,
        remove_comments=True,
        remove_pis=True,
    )
    try:
        root = etree.fromstring(content.encode() if isinstance(content, str) else content, parser)
    except etree.XMLSyntaxError as error:
        raise DescriptorError(f"line {error.lineno}: it is not well-formed XML: {error.msg}.") from None
    declarations = root.getroottree().docinfo.internalDTD
    if (declarations is not None and declarations.entities()) or next(root.iter(etree.Entity), None) is not None:
        raise DescriptorError("it uses XML entities, which are never expanded. Write their values out.")
    for element in root.iter():
        element.text = (element.text or "").strip() or None
        element.attrib.update({key: value.strip() for key, value in element.attrib.items()})
    with located(root):
        if root.tag != f"{{{MAP_NAMESPACE}}}trimap":
            raise ValueError(f'the root of a descriptor must be <trimap xmlns="{MAP_NAMESPACE}">.')
    # libxml2 validates much faster than xmlschema, which is better at saying what is wrong.
    validator = etree.XMLSchema(file=_SCHEMA)
    if validator.validate(root):
        return root
    if len(content) > _MOST_EXPLAINED_BYTES:
        raise DescriptorError(f"line {validator.error_log[0].line}: {validator.error_log[0].message}")
    for problem in _schema().iter_errors(root):
        with located(getattr(problem, "invalid_child", None) if _blames_child(problem) else problem.elem):
            raise ValueError(_reason(problem))
    return root


def name(element: Any) -> str:
    """An element's name, without its namespace."""
    return element.tag.rpartition("}")[2]


@contextmanager
def located(element: Any, k: int | None = None) -> Iterator[None]:
    """Give any `ValueError` the line and name of an element, and the component that was being read."""
    try:
        yield
    except DescriptorError:
        raise
    except ValueError as error:
        component = "" if k is None else f" of component {k}"
        raise DescriptorError(f"line {element.sourceline}, <{name(element)}>{component}: {error}") from None


@cache
def _schema() -> Any:
    import xmlschema  # slow to import

    return xmlschema.XMLSchema(_SCHEMA, allow="local")


def _blames_child(problem: Any) -> bool:
    return getattr(problem, "invalid_child", None) is not None


def _reason(problem: Any) -> str:
    """The validator's complaint, in the format's own words where it would quote a pattern or a grammar."""
    if _blames_child(problem) and problem.expected:
        namespace = BASIS_NAMESPACE if name(problem.elem) == "spanbasis" else MAP_NAMESPACE
        what = "unknown basis" if namespace == BASIS_NAMESPACE else "this element does not belong here"
        expected = " or ".join(f"<{element.local_name}>" for element in problem.expected)
        return f"{what}. Expected {expected}, in the namespace {namespace!r}."
    example = "numbers such as 0,2,1" if name(problem.elem) == "midx" else "a selector such as *, 2, 1:3 or :2"
    reason = re.sub(r"value doesn't match any pattern.*", f"{problem.obj!r} is not {example}", problem.reason or "")
    return f"{reason.rstrip('.')}."
