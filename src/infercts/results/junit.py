"""A result as JUnit XML.

pytest's own file cannot hold the verdict, so a run with its card missing would look green in it.
"""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from infercts.results.records import Case, Outcome, Result, Standing, Verdict
from infercts.results.requirements import unmet_in_run
from infercts.results.text import circumstances, counts

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def as_junit(result: Result) -> bytes:
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="infercts", time=str(result.seconds))
    suite.set("timestamp", result.started.isoformat())
    stack = result.stack
    _add_properties(
        suite,
        verdict=result.headline,
        device=stack.device.name if stack.device else "cpu",
        torch=stack.torch,
        triton=stack.triton,
        backend=stack.backend,
        seed=stack.seed,
        conditions_off=", ".join(result.conditions_off) or None,
        circumstances="\n".join(circumstances(result)) or None,
    )
    for case in result.cases:
        if case.outcome is not Outcome.DESELECTED:
            _add_case(suite, case)
    for claim in result.claims:
        _add_verdict(suite, "verdict", claim.target, claim, result)
        for name, standing in claim.subjects.items():
            _add_verdict(suite, f"verdict.{claim.target}", name, standing, result)
    if not result.claims:
        element = SubElement(suite, "testcase", classname="verdict", name="run", time="0")
        why = ": ".join(filter(None, (result.headline, "; ".join(result.reasons))))
        _add_note(element, "skipped" if result.is_green else "failure", why)
    for name, why in unmet_in_run(result).items():
        element = SubElement(suite, "testcase", classname="required", name=name, time="0")
        _add_note(element, "failure", why)
    for total, path in ("tests", "."), ("failures", "failure"), ("errors", "error"):
        suite.set(total, str(len(suite.findall(f"testcase/{path}"))))
    suite.set("skipped", str(len(suite.findall("testcase/skipped"))))
    ElementTree.indent(suites)
    xml: bytes = ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"


def _add_verdict(suite: Element, group: str, name: str, standing: Standing, result: Result) -> None:
    """It passes only on silicon with no waiver. A subject that a green run lacks is skipped."""
    element = SubElement(suite, "testcase", classname=group, name=name, time="0")
    _add_properties(element, verdict=standing.verdict.value, cases=counts(standing))
    if standing.verdict not in (Verdict.CONFORMANT, Verdict.PARTIAL):
        off = [f"serving conditions were turned off: {', '.join(result.conditions_off)}"]
        reasons = dict.fromkeys(standing.reasons + off * bool(result.conditions_off))
        is_red = not standing.verdict.is_green and not result.is_green
        why = f"{standing.verdict.value}: {'; '.join(reasons)}"
        _add_note(element, "failure" if is_red else "skipped", why)


def _add_case(suite: Element, case: Case) -> None:
    path, _, name = case.id.partition("::")
    module = path.removesuffix(".py").replace("/", ".")
    element = SubElement(suite, "testcase", classname=module, name=name, time=str(case.seconds))
    if case.evidence:
        facts = {"bound_used": case.bound_used, "host_only": case.host_only or None}
        _add_properties(element, evidence=case.evidence.value, **facts)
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
