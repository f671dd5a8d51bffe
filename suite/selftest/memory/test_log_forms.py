"""Logs as people keep them: headed by a command, shared by several servers, and full of names."""

from itertools import chain, zip_longest

import pytest

from infercts.memory.logs.privacy import anonymous
from infercts.memory.logs.records import Fit
from suite.memory.command_line import infercts
from suite.memory.spellings import SPELLINGS
from suite.naming import named
from suite.selftest.memory.made_up_logs import SERVING, load_lines, loads_of, prefixed, written

pytestmark = pytest.mark.selftest

FLAGS = "-c 4096 -np 2"
COMMANDS = {
    "bare": f"llama-server -m a.gguf {FLAGS}",
    "bash": f"(base) ann@box:~/llama.cpp$ ./build/bin/llama-server -m a.gguf {FLAGS} 2>&1 | tee x",
    "zsh": f"ann@mac llama.cpp % llama-server -m a.gguf {FLAGS}",
    "starship": f"\u276f llama-server -m a.gguf {FLAGS} &",
    "variables": f"# CUDA_VISIBLE_DEVICES=0 sudo nohup llama-server -m $MODEL {FLAGS} # mine",
    "powershell": f"PS C:\\llama> .\\llama-server.exe -m D:\\a.gguf {FLAGS} *> log.txt",
    "powershell-quoted": f'PS C:\\> & "C:\\My Apps\\llama-server.exe" -m "D:\\a b.gguf" {FLAGS}',
    "cmd": f"C:\\llama>llama-server -m a.gguf {FLAGS}",
    "docker": f"$ docker run --name llama-server -c 2 ghcr.io/a/llama.cpp:server-cuda {FLAGS}",
    "systemd": f"ExecStart=/usr/bin/llama-server --alias -x -m a.gguf {FLAGS}",
    "llama-swap": f"[DEBUG] <a> Executing start command: /app/llama-server {FLAGS}, env: A=1",
    "ollama": f'level=INFO source=server.go:1 msg="starting" cmd="/lib/llama-server {FLAGS}" n=1',
    "backslashes": "llama-server \\\n  -m \\\n a.gguf \\\n  -c \\\n 4096 \\\n  -np 2",
    "second-prompt": "$ llama-server -m a.gguf \\\n> -c 4096 \\\n> -np 2",
    "backticks": "PS C:\\> .\\llama-server.exe `\n>> -m a.gguf `\n>> -c 4096 `\n>> -np 2",
    "carets": "C:\\>llama-server.exe -m a.gguf ^\nMore? -c 4096 ^\nMore? -np 2",
    "then-its-journal": f"$ llama-server {FLAGS}\n$ journalctl -u llama-server -b -1",
}
BODY = load_lines().partition("\n")[2] + SERVING


@named("command", COMMANDS)
def test_a_command_gives_the_flags(command, tmp_path):
    (load,) = loads_of(tmp_path, f"{command}\n{BODY}")
    assert load.args == FLAGS.split()


@named("spell", SPELLINGS)
def test_a_command_of_several_lines_in_any_spelling(spell, tmp_path):
    (path := tmp_path / "a.log").write_bytes(spell(f"{COMMANDS['backslashes']}\n{BODY}"))
    assert "args: [-c, '4096', -np, '2']" in infercts("ingest", path).out


@pytest.mark.parametrize("command", ["llama-server -c $CTX", "llama-server -c 4096 -n ..."])
def test_a_command_that_cannot_be_read_whole_gives_none(command, tmp_path):
    assert loads_of(tmp_path, f"{command}\n{BODY}")[0].args is None


def test_a_pattern_keeps_its_backslashes_on_windows(tmp_path):
    command = r'PS C:\> .\llama-server.exe -md ..\ann\d.gguf -ot "\.ffn_.*_exps\.=CPU"'
    (load,) = loads_of(tmp_path, f"{command}\n{BODY}")
    assert load.args == ["-md", "d.gguf", "-ot", r"\.ffn_.*_exps\.=CPU"]


def interleaved(*texts):
    rounds = zip_longest(*(text.splitlines(keepends=True) for text in texts), fillvalue="")
    return "".join(chain.from_iterable(rounds))


def spawning(name, port, flags):
    words = ["/opt/llama-server", "--host", "127.0.0.1", "--model", f"/home/ann/{name}.gguf"]
    lines = [f"spawning server instance with name={name} on port {port}"]
    lines += ["spawning server instance with args:", *(f"  {w}" for w in words + flags.split())]
    return prefixed("srv          load: ", "\n".join(lines))


def router(ending=""):
    """Two children load at once, and the first is then started again on its port."""
    small, large = (load_lines(m).partition("\n")[2] + SERVING for m in ("qwen3-0.6b", "qwen3-8b"))
    first = spawning("small", 8081, "--ctx-size 8192 --swa-full")
    second = spawning("large", 50002, "--ctx-size 8192 --parallel 4 --kv-unified")
    children = prefixed("[ 8081] ", small), second + prefixed("[50002] ", large)
    return "$ llama-server --models-preset a.ini -c 1\n" + first + interleaved(*children) + ending


@pytest.mark.parametrize("prefix", ["", "box llama-server[7]: ", "router-1  | "])
def test_a_routers_children_are_kept_apart(prefix, tmp_path):
    again = spawning("third", 8081, "--ctx-size 512") + prefixed("[ 8081] ", BODY)
    loads = loads_of(tmp_path, prefixed(prefix, router(again)))
    assert [" ".join(load.args) for load in loads] == [
        "--ctx-size 8192 --swa-full",
        "--ctx-size 8192 --parallel 4 --kv-unified",
        "--ctx-size 512",
    ]
    alone = [loads_of(tmp_path, load_lines(m))[0] for m in ("qwen3-0.6b", "qwen3-8b", "qwen3-8b")]
    assert [load.buffers for load in loads] == [load.buffers for load in alone]


def test_the_router_says_which_child_the_kernel_killed(tmp_path):
    ending = "kernel: Out of memory: Killed process 9 (llama-server) anon-rss:1024kB\n"
    ending += "srv operator(): instance name=small exited with status 1\n"
    small, large = loads_of(tmp_path, router(ending))
    assert (small.failed.cause, large.failed) == ("oom kill", None)


@pytest.mark.parametrize("form", ["{}-1  | ", "box llama-server[{}]: ", "[pod/{}/server] "])
def test_services_in_one_log_are_kept_apart(form, tmp_path):
    logs = [load_lines(model) for model in ("qwen3-0.6b", "qwen3-8b")]
    mixed = interleaved(*(prefixed(form.format(n), log) for n, log in enumerate(logs, 1)))
    assert loads_of(tmp_path, mixed) == [loads_of(tmp_path, log)[0] for log in logs]


def test_what_fit_decided_and_the_expert_cache_are_kept(tmp_path):
    log = """common_params_fit_impl: context size reduced from 40960 to 4096 -> need 9 MiB less
        common_params_fit_impl:   - CUDA0 (A GPU): 49 layers ( 7 overflowing),  900 MiB used, 1 MiB
    """
    (load,) = loads_of(tmp_path, log + BODY + "init: CUDA0 MoE cache size = 64.00 MiB for 9 MiB")
    assert load.fit == Fit(4096, {"CUDA0": 49}, {"CUDA0": 7})
    assert (load.buffers[-1].kind, load.buffers[-1].mib) == ("moe_cache", 64)


def test_an_early_projector(tmp_path):
    log = """clip_model_load: CLIP using CUDA backend
        clip_model_load: model size:     320.25 MB
        clip_model_load: params backend buffer size =  320.25 MB (201 tensors)
        clip_model_load: compute allocated memory: 20.50 MB
    """
    parts = [(b.part, b.buffer, b.mib) for b in loads_of(tmp_path, log + BODY)[0].buffers if b.part]
    assert parts == [("weights", "CUDA0", 320.25), ("compute", "CUDA0", 20.5)]


@pytest.mark.parametrize("peer", ["192.0.2.17:50052", "ann.example:50052", "[2001:db8::17]:50052"])
def test_a_fixture_names_no_peer(peer, tmp_path):
    log = f"""$ llama-server --rpc 192.0.2.9:1,{peer} -ot exps=RPC0[{peer}]
        load: using device RPC0 (192.0.2.9:1) (unknown id) - 10 MiB free
        load: using device RPC1 ({peer}) (unknown id) - 20 MiB free
        load_tensors: RPC0[192.0.2.9:1] model buffer size = 1.00 MiB
        load_tensors: RPC0[{peer}] model buffer size = 2.00 MiB
        alloc_tensor_range: failed to allocate RPC0[{peer}] buffer of size 1048576
    """
    (load,) = loads_of(tmp_path, log)
    assert [buffer.buffer for buffer in load.buffers] == ["RPC0", "RPC1"]
    assert (load.failed.buffer, load.args[-1]) == ("RPC1", "exps=RPC1")
    shown = infercts("ingest", written(tmp_path, log)).out
    assert not any(part in shown for part in ("192.0", "example", "db8"))


@pytest.mark.parametrize(
    "path",
    [
        "/home/ann/models/d.gguf",
        "'/Users/Ann O'Neil/my models/d.gguf'",
        r"C:\Users\Ann Lee\d.gguf",
        r"\\ann-nas\share\d.gguf",
        "~ann/d.gguf",
        "ann/models/d.gguf",
        "/home/ann",
        "https://ann.example/d.gguf?token=1",
        "ann.example:8080",
    ],
)
def test_a_fixture_names_no_folder(path, tmp_path):
    log = f"""print_info: general.name = /home/ann/checkpoints/tuned
        load_tensors: CUDA0 model buffer size = 1.00 MiB
        llama_model_load: error loading model: failed to load model from {path}
    """
    shown = infercts("ingest", written(tmp_path, log)).out
    assert "failed to load model from" in shown
    assert "name: tuned" in shown
    assert "ann" not in shown.lower()


@pytest.mark.parametrize(
    "line",
    [
        "0.12.123.234 I load_tensors: offloaded 41/41 layers to GPU",
        "using device CUDA0 (A GPU) (000f:01:00.0) - 117434 MiB free",
        "ggml-cuda.cu:1234: the K/V cache ( 4 / 8 seqs) at 09:00:10",
    ],
    ids=["time", "bus", "source"],
)
def test_other_text_is_left_as_it_is(line):
    assert anonymous(line) == line
