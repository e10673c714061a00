"""The example server, over HTTP on the loopback."""

import contextlib
import http.client
import json
import math
import re
import subprocess
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from machine import HAS_GPU, ROOT, built_with_tms, environment, require_torchscript, run

TOKENS = {"dtype": "int64", "shape": [1, 3], "data": [5, 6, 7]}

EXPORT = """
    import json, pathlib, sys, torch, transformers
    sys.path.insert(0, "{root}/examples/server")
    import export

    folder, answers = pathlib.Path("{folder}"), {{}}
    config = transformers.BertConfig(
        vocab_size=4000, hidden_size=128, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=128, attn_implementation="eager",
    )
    for name in "abc":
        model = transformers.BertModel(config).eval()
        answers[name] = export.Served(model)(torch.tensor([[5, 6, 7]])).flatten().tolist()
        export.export(model, folder / f"{{name}}.pt")
    mixer = torch.jit.script(torch.nn.Module())
    mixer.define("def forward(self, x, keep):\\n return [x @ torch.eye(2).to(x) * keep, keep]\\n")
    mixer.save(folder / "mixer.pt")
    (folder / "answers.json").write_text(json.dumps(answers))
"""

# Compiling is slow, so there is one small package, and the tests edit copies of it.
COMPILE = """
    import json, pathlib, sys, torch, transformers
    sys.path.insert(0, "{root}/examples/server")
    import export

    folder = pathlib.Path("{folder}")
    config = transformers.BertConfig(
        vocab_size=4000, hidden_size=128, num_hidden_layers=0, attn_implementation="eager"
    )
    transformers.BertModel(config).save_pretrained(folder / "checkpoint")
    model = transformers.BertModel.from_pretrained(folder / "checkpoint")
    served, tokens = export.Served(model), torch.tensor([[5, 6, 7]])
    answers = dict(p=served(tokens).flatten().tolist())
    export.export(model, folder / "p.pt2")
    torch.save(model.embeddings.word_embeddings.weight.detach().normal_(), folder / "q.words")
    answers["q"] = served.cpu()(tokens).flatten().tolist()
    (folder / "answers.json").write_text(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require_torchscript()
    folder = tmp_path_factory.mktemp("models")
    run(EXPORT.format(root=ROOT, folder=folder), cuda=HAS_GPU, TRANSFORMERS_VERBOSITY="error")
    return folder


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    run(COMPILE.format(root=ROOT, folder=folder), cuda=HAS_GPU, **quiet)
    return folder / "p.pt2"


def copy_package(source, target, suffix, edit):
    """Passes each file whose name ends in `suffix` through `edit`. None leaves the file out."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content = edit(old.read(name)) if name.endswith(suffix) else old.read(name)
            if content is not None:
                new.writestr(name, content)


def with_limits(edit):
    def edit_metadata(content):
        metadata = json.loads(content)
        return json.dumps(metadata | {"limits": json.dumps(edit(*json.loads(metadata["limits"])))})

    return "metadata.json", edit_metadata


@pytest.fixture(scope="module")
def program():
    path = built_with_tms("examples") / "server"
    if not path.exists():
        pytest.skip("needs cpp-httplib and nlohmann_json")
    return path


@contextlib.contextmanager
def serving(*command):
    """Yields a function that sends a request, and returns its status and body."""
    options = {"env": environment(cuda=HAS_GPU), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--port", "0"], **options) as server:
        try:
            port = re.search(r"http://127\.0\.0\.1:(\d+)$", server.stdout.readline())[1]

            def ask(method, path, body=None, **headers):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
                    body = json.dumps(body) if isinstance(body, dict) else body
                    link.request(method, path, body, headers)
                    response = link.getresponse()
                    text = response.read().decode()
                return response.status, json.loads(text) if text.startswith("{") else text

            yield ask
        finally:
            server.terminate()
    assert server.returncode == 0


def test_three_models_take_turns_in_room_for_two(program, folder):
    answers = json.loads((folder / "answers.json").read_text())
    with serving(program, folder, "--budget-mib", "9") as ask:

        def infer(name):
            status, body = ask("POST", f"/models/{name}/infer", {"inputs": [TOKENS]})
            assert (status, body["outputs"][0]["shape"]) == (200, [1, 128])
            assert body["outputs"][0]["data"] == pytest.approx(answers[name], abs=1e-3)

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(infer, "abacbc" * 10))
        assert ask("POST", "/models/a/resume")[1]["paused"] is False
        assert ask("POST", "/models/a/pause")[1]["resident_bytes"] == 0
        assert [model["name"] for model in ask("GET", "/models")[1]["models"]] == [*"abc", "mixer"]
        lines = ask("GET", "/metrics")[1].splitlines()
        metrics = {
            name: int(value) for name, value in (line.split() for line in lines if line[0] != "#")
        }
        assert metrics["tms_hits_total"] + metrics["tms_misses_total"] == 61
        assert metrics["tms_evictions_total"] > 0
        assert metrics['tms_model_paused{model="a"}'] == 1
        assert metrics["tms_resident_bytes"] <= 9 << 20
        infer("a")


def test_packages_and_torchscript_take_turns_in_room_for_one(program, folder, package, tmp_path):
    answers = json.loads((folder / "answers.json").read_text())
    answers |= json.loads(package.with_name("answers.json").read_text())
    (tmp_path / "a.pt").symlink_to(folder / "a.pt")
    (tmp_path / "p.pt2").symlink_to(package)
    words = package.with_name("q.words").read_bytes()
    copy_package(package, tmp_path / "q.pt2", "/weight_0", lambda _: words)
    with serving(program, tmp_path, "--budget-mib", "5") as ask:

        def infer(name, rows):
            tokens = {**TOKENS, "shape": [rows, 3], "data": TOKENS["data"] * rows}
            status, body = ask("POST", f"/models/{name}/infer", {"inputs": [tokens]})
            assert (status, body["outputs"][0]["shape"]) == (200, [rows, 128])
            assert body["outputs"][0]["data"] == pytest.approx(answers[name] * rows, abs=1e-3)

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(infer, "pppqqa" * 16, [*range(1, 33)] * 3))
        for name in "pqap":
            infer(name, 1)
            models = ask("GET", "/models")[1]["models"]
            [resident] = [model for model in models if model["resident_bytes"]]
            assert resident["name"] == name
            assert resident["live_bytes"] > 4000 * 128 * 4
        assert ask("POST", "/models/p/pause")[1]["resident_bytes"] == 0
        assert ask("POST", "/models/p/resume")[1]["paused"] is False
        infer("p", 1)


def test_a_package_runs_only_on_inputs_that_it_was_compiled_for(program, package, tmp_path):
    def tokens(*shape, dtype="int64", value=5):
        return {"dtype": dtype, "shape": shape, "data": [value] * math.prod(shape)}

    (tmp_path / "p.pt2").symlink_to(package)
    pair = with_limits(lambda limits: [limits | {"min_shape": [1, 2]}] * 2)
    copy_package(package, tmp_path / "pair.pt2", *pair)
    with serving(program, tmp_path, "--budget-mib", "9") as ask:

        def refuse(name, inputs, status, cause):
            answer = ask("POST", f"/models/{name}/infer", {"inputs": inputs})
            assert (answer[0], cause in answer[1]["error"]) == (status, True), answer

        refuse("p", [], 400, "takes 1 inputs, not 0")
        refuse("p", [TOKENS] * 2, 400, "takes 1 inputs, not 2")
        refuse("p", [tokens(1, 3, dtype="int32")], 400, '"dtype" must be int64')
        for shape in [], [3], [1, 1, 3], [33, 1], [1, 513]:
            refuse("p", [tokens(*shape)], 400, "within [32,512]")
        for value in -1, 4000:
            refuse("p", [tokens(1, 3, value=value)], 400, "from 0 to 3999")
        refuse("pair", [tokens(1, 1)] * 2, 400, "at least [1,2]")
        refuse("pair", [TOKENS, tokens(1, 2)], 400, '"shape"[1] of input 1 must be 3')
        refuse("pair", [TOKENS] * 2, 422, "the model failed")
        for shape in [1, 1], [32, 512]:
            assert ask("POST", "/models/p/infer", {"inputs": [tokens(*shape)]})[0] == 200


def test_it_says_what_is_wrong_with_a_package(program, package, tmp_path):
    def refuse(cause):
        command = program, tmp_path, "--budget-mib", "9", "--port", "0"
        options = {"env": environment(cuda=HAS_GPU), "capture_output": True, "text": True}
        done = subprocess.run(command, timeout=100, **options)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr

    def without(key):
        return with_limits(lambda limits: [{name: limits[name] for name in limits.keys() - {key}}])

    bad = tmp_path / "bad.pt2"
    for suffix, edit, cause in [
        ("weights_config.json", lambda _: None, "with its weights outside its code"),
        ("weights_config.json", lambda _: "{}", "lacks the weight model."),
        ("weights_config.json", lambda text: text.replace(b"[4000,", b"[4001,"), "out of bounds"),
        (".so", lambda _: "not a library", "bad.pt2"),
        ("metadata.json", lambda _: '{"AOTI_DEVICE_KEY": "xpu"}', "compiled for xpu"),
        (*with_limits(lambda _: None), "no limits"),
        (*without("min_shape"), 'lack "min_shape"'),
        (*without("max"), 'need a "min" and a "max"'),
    ]:
        copy_package(package, bad, suffix, edit)
        refuse(cause)
    bad.write_bytes(package.read_bytes()[:-1000])
    refuse("bad.pt2")


def test_two_servers_share_a_budget(program, folder):
    command = program, folder, "--budget-mib", "5", "--shared", str(uuid.uuid4())
    with serving(*command) as first, serving(*command) as second:
        for ask, other in (first, second), (second, first), (first, second):
            assert ask("POST", "/models/a/infer", {"inputs": [TOKENS]})[0] == 200
            assert other("GET", "/models")[1]["models"][0]["resident_bytes"] == 0


def test_bad_requests_get_their_cause(program, folder):
    def inputs(**changes):
        return {"inputs": [{**TOKENS, **changes}]}

    row = {"dtype": "float32", "shape": [1, 2], "data": [1, 2.5]}
    keep = {"dtype": "bool", "shape": [2], "data": [False, False]}
    with serving(program, folder, "--budget-mib", "9", "--max-body-kib", "64") as ask:
        for name, body, status, cause in [
            ("z", inputs(), 404, "there is no model z"),
            ("z" * 10_000, None, 414, "too long"),
            ("a", b"\xff{", 400, "not JSON"),
            ("a", None, 400, "not JSON"),
            ("a", "[" * 30_000 + "]" * 30_000, 400, 'must be {"inputs"'),
            ("a", " " * 70_000, 413, "over 65536 bytes"),
            ("a", {"inputs": []}, 400, "takes 1 inputs, not 0"),
            ("a", {"inputs": [3]}, 400, '"dtype" is missing'),
            ("a", inputs(dtype="int7"), 400, '"dtype" must be bool,'),
            ("a", inputs(dtype="float32"), 400, '"dtype" must be int64'),
            ("a", inputs(shape=[2, 3]), 400, "does not fit 3 values"),
            ("a", inputs(shape=[-1, -3]), 400, "positive integers"),
            ("a", inputs(shape=[3]), 400, "within [32,512]"),
            ("a", inputs(data=[1, 4000, 2]), 400, '"data"[1] must be an integer from 0 to 3999'),
            ("a", inputs(data=[1, 2, 2**64 - 1]), 400, '"data"[2]'),
            ("a", inputs(data=[0.5, 1, 2]), 400, '"data"[0]'),
            ("a", inputs(data=[[1], [2], [3]]), 400, "must be flat"),
            ("mixer", {"inputs": [{**row, "data": [1, 1e300]}, keep]}, 400, "to 3.40282e+38"),
            ("mixer", {"inputs": [row]}, 422, "missing value for argument 'keep'"),
            ("mixer", {"inputs": [{**row, "shape": [2, 1]}, keep]}, 422, "cannot be multiplied"),
        ]:
            answer = ask("POST", f"/models/{name}/infer", body)
            assert (answer[0], cause in answer[1]["error"]) == (status, True), answer
        assert ask("GET", "/models/a/infer")[0] == 405
        assert ask("POST", "/models")[0] == 405
        assert ask("GET", "/")[0] == ask("POST", "/models//pause")[0] == 404
        assert ask("POST", "/models/a/infer", "{}", **{"Content-Encoding": "gzip"})[0] == 415
        assert ask("POST", "/models/a/infer", **{"Transfer-Encoding": "chunked"})[0] == 411
        outputs = ask("POST", "/models/mixer/infer", {"inputs": [row, keep]})[1]["outputs"]
        assert [(output["dtype"], output["data"]) for output in outputs] == [
            ("float32", [0, 0]),
            ("bool", [0, 0]),
        ]


def test_it_says_why_it_cannot_start(program, folder, package, tmp_path):
    (tmp_path / "broken.pt").write_text("not an archive")
    (twice := tmp_path / "twice").mkdir()
    (twice / "a.pt").symlink_to(folder / "a.pt")
    (twice / "a.pt2").symlink_to(package)
    for arguments, cause in [
        ([], "usage:"),
        ([folder], "--budget-mib is missing"),
        ([folder, "--budget-mib", "1e3"], "must be a whole number"),
        ([folder, "--budget-mib", "9", "--colour", "red"], "unknown option --colour"),
        ([folder, "--budget-mib", "1"], "and the budget is 1.00 MiB"),
        ([tmp_path, "--budget-mib", "9"], "broken.pt"),
        ([twice, "--budget-mib", "9"], "has both a.pt and a.pt2"),
        ([tmp_path / "missing", "--budget-mib", "9"], "No such file"),
    ]:
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
