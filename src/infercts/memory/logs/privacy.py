"""Keeps folders and network addresses out of fixtures, which are made to be shared."""

import re

_ADDRESS = "ADDRESS"
_URL = re.compile(r"\b[a-z]{2,8}://[^\s'\"]+")
_HOST = re.compile(
    # llama.cpp starts its lines with times such as 0.12.123.234.
    r"(?<=[^\w.])\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?(?![\w.]\w| [DIWE] )"
    r"|\[[0-9a-f]*:[0-9a-f:]+(?:%\w+)?\]:\d+"
    r"|(?<![\w.:-])[A-Za-z][\w.-]{0,200}(?<!\.c|\.h|\.m)(?<!\.cu|\.go)(?<!pp|uh):\d{4,5}\b"
)
_PATH_START = r"(?:[A-Za-z]:|~\w*|\.\.?|\$\{?\w+\}?|%\w+%)?(?:/|\\\\?)(?=[^\s/])"
# A folder's name may hold spaces and quotes, so all up to the last separator is taken for folders.
_FOLDERS = re.compile(rf"(?<![^\s'\"=(:,\[]){_PATH_START}(?:.*[/\\])?")
_RELATIVE = re.compile(r"(?<![^\s'\"=(])[^\s'\"]{1,1000}[/\\](?=[^\s/\\]+\.gguf)")
_HOME_ITSELF = re.compile(r"([/\\](?:home|Users)[/\\]+)[^/\\]*$")
_PEER = re.compile(r"\bRPC(\d{0,2})\[((?:\[[^\]]{1,60}\])?[^\]]{1,260})\]")
_NAMED_PEER = re.compile(r"\bRPC(\d{1,2})(?: \(| ?: )(\S{1,260}:\d{1,5})\b")


def anonymous(text: str) -> str:
    """One line, with each path cut down to its file's name, and without addresses."""
    text = _HOST.sub(_ADDRESS, _URL.sub(_ADDRESS, text))
    return _RELATIVE.sub("", _FOLDERS.sub("", _HOME_ITSELF.sub(r"\1FOLDER", text)))


def without_folder(name: str) -> str:
    """For a name that may be a path, as a converter leaves in `general.name`."""
    is_path = re.match(rf"{_PATH_START}(?!\.)|\w+://", name)
    return anonymous(name) if is_path else name


class Peers:
    """llama.cpp names a remote buffer by its peer's address, and by its index on that peer."""

    def __init__(self) -> None:
        self._first_device: dict[str, int] = {}
        self._named: set[str] = set()

    def expect(self, addresses: str) -> None:
        """From --rpc, whose order numbers the devices."""
        for address in addresses.split(","):
            self._first_device.setdefault(address, len(self._first_device))

    def as_devices(self, line: str) -> str:
        """With each remote buffer under its device's name, as in RPC1."""
        if (named := _NAMED_PEER.search(line)) and named[2] not in self._named:
            self._named.add(named[2])
            self._first_device[named[2]] = int(named[1])
        return _PEER.sub(self._device, line)

    def _device(self, found: re.Match[str]) -> str:
        self.expect(found[2])
        return f"RPC{self._first_device.get(found[2], 0) + int(found[1] or 0)}"
