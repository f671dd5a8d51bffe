"""A result as JUnit XML.

pytest's own file cannot hold the verdict, so a run with its card missing would look green in it.
"""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from infercts.results.records import Case, Outcome, Result, Verdict

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def as_junit(result: Result) -> bytes:
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="infercts", time=str(result.seconds))
    suite.set("timestamp", result.started.isoformat())
    stack = result.stack
    _add_properties(
        suite,
        verdict=result.verdict.value,
        device=stack.device.name if stack.device else "cpu",
        torch=stack.torch,
        triton=stack.triton,
        backend=stack.backend,
        seed=stack.seed,
    )
    for case in result.cases:
        if case.outcome is not Outcome.DESELECTED:
            _add_case(suite, case)
    for claim in result.claims:
        element = SubElement(suite, "testcase", classname="verdict", name=claim.target, time="0")
        why = f"{claim.verdict.value}: {'; '.join(claim.reasons)}"
        if claim.verdict is Verdict.REHEARSAL:
            _add_note(element, "skipped", why)
        elif claim.verdict in (Verdict.INCOMPLETE, Verdict.NONCONFORMANT):
            _add_note(element, "failure", why)
    for total, path in ("tests", "."), ("failures", "failure"), ("errors", "error"):
        suite.set(total, str(len(suite.findall(f"testcase/{path}"))))
    suite.set("skipped", str(len(suite.findall("testcase/skipped"))))
    ElementTree.indent(suites)
    xml: bytes = ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)
    return xml


def _add_case(suite: Element, case: Case) -> None:
    path, _, name = case.id.partition("::")
    module = path.removesuffix(".py").replace("/", ".")
    element = SubElement(suite, "testcase", classname=module, name=name, time=str(case.seconds))
    if case.evidence:
        _add_properties(element, evidence=case.evidence.value, bound_used=case.bound_used)
    if case.outcome is not Outcome.PASSED:
        tag = {Outcome.FAILED: "failure", Outcome.CRASHED: "error"}.get(case.outcome, "skipped")
        note = ": ".join(filter(None, (case.outcome.value, case.reason)))
        _add_note(element, *(("skipped", f"waived: {note}") if case.is_excused else (tag, note)))


def _add_note(parent: Element, tag: str, text: str) -> None:
    text = _printable(text)
    SubElement(parent, tag, message=text.partition("\n")[0]).text = text


def _add_properties(parent: Element, **values: object) -> None:
    properties = SubElement(parent, "properties")
    for name, value in values.items():
        if value is not None:
            SubElement(properties, "property", name=name, value=_printable(str(value)))


def _printable(text: str) -> str:
    return _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
