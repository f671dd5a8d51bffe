"""The ways in which a log reaches us: each turns a clean log's text into a file's bytes."""

import json
import re


def _each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


def _prefixed(prefix):
    return _each_line(lambda line: prefix + line)


def _coloured(line):
    return re.sub(r"^([\d.]+) (\w) (.*)", "\x1b[34m\\1\x1b[0m \x1b[32m\\2 \\3\x1b[0m", line)


SPELLINGS = {
    "no-timestamps": _each_line(lambda line: re.sub(r"^[\d.]+ \w ", "", line)),
    "epoch": _prefixed("[1790000000] "),
    "docker": _prefixed("2026-03-04T05:06:07.123456789Z "),
    "compose": _prefixed("\x1b[36mllama-server-1  |\x1b[0m "),
    "kubernetes": _prefixed("2026-03-04T05:06:07.1Z stderr F "),
    "journald": _prefixed("Mar 04 05:06:07 node llama-server[812]: "),
    "syslog": _prefixed("Mar  4 05:06:07 node llama: "),
    "router": _prefixed("[40123] "),
    "spinner": _prefixed("|\b/\b "),
    "json-lines": _each_line(lambda line: json.dumps({"type": "log", "msg": f"{line}\n"})),
    "docker-json": _each_line(lambda line: json.dumps({"log": f"{_coloured(line)}\r\n"})),
    "journald-json": _each_line(lambda line: json.dumps({"MESSAGE": list(line.encode())})),
    "colour": _each_line(_coloured),
    "pasted": _each_line(lambda line: line.replace("  ", "\xa0 ")),
    "one-space": _each_line(lambda line: " ".join(line.split())),
    "decimal-comma": _each_line(lambda line: re.sub(r"(buffer size = +\d+)\.", r"\1,", line)),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-without-bom": lambda text: text.encode("utf-16-le"),
    "rotated-in-place": lambda text: bytes(4000) + text.encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    # The reader takes 128 KiB at a time, so some line is then cut in two.
    "after-chatter": lambda text: (b"." * 99 + b"\n") * 1270 + text.encode(),
}
