"""Images through real processes: every API, all three stages apart, and each of them killed."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from playwright.sync_api import expect, sync_playwright

import splitserve
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import retrained
from tests.support.engines import make_engine
from tests.support.processes import (
    FREE_PORTS,
    Process,
    Server,
    assert_handed_off,
    eventually,
    patiently,
    run_command,
    up,
)
from tests.support.programs import require_program
from tests.support.vision import (
    FAMILIES,
    SMOLVLM,
    SeeingOracle,
    asking,
    data_url,
    encoded,
    generate_seeing,
    picture,
    save_seeing_checkpoint,
    saved,
    served,
)
from tests.support.workers import outputs_of_sequences

SLOWLY = sys.executable, "-m", "tests.support.slow_worker"
SMALL = "--kv-cache-gb", "0.01", "--peer-timeout", "5"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeing_checkpoint(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture(scope="module")
def staged(folder):
    with up(folder, "--encode", "1", "--prefill-tp", "2", "--decode-pp", "2", *SMALL) as server:
        yield server


def chat(server, message, count=8, **more):
    body = {"messages": [message], "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": True, "return_token_ids": True}
    response = server.http.post("/v1/chat/completions", json=body | more)
    assert response.status_code == 200, response.text
    return response.json()


def output(reply):
    [choice] = reply["choices"]
    return choice["token_ids"], [one["logprob"] for one in choice["logprobs"]["content"]]


def alone(folder, message, count=8):
    params = SamplingParams(count, temperature=0, logprobs=0)
    sequences = generate_seeing(make_engine(folder), [encoded(served(folder), message)], params)
    return tuple(outputs_of_sequences(sequences)[0])


def encodings(server):
    counts = dict.fromkeys(["encode", "prefill", "decode"], 0)
    for worker in server.workers():
        counts[worker["role"]] += worker["encoded_images"]
    return counts


def test_an_image_is_encoded_once_by_the_encoder_and_changes_no_bit(staged, folder):
    before, pictures = encodings(staged), [picture(10), picture(11, (31, 90))]
    message = asking(pictures[0], "the fox", pictures[1], "the dog")
    assert_handed_off(reply := chat(staged, message))
    assert output(reply) == alone(folder, message)
    for again in asking(*pictures[:1], "the fox", *pictures[1:], "who"), asking("a", pictures[1]):
        assert output(chat(staged, again)) == alone(folder, again)
    assert encodings(staged) == {"encode": before["encode"] + 2, "prefill": 0, "decode": 0}
    cached = chat(staged, message)["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= reply["usage"]["prompt_tokens"] - 16
    assert 'splitserve_worker_encoded_images_total{dp_rank="0"' in staged.http.get("/metrics").text
    staged.wait_until_nothing_is_held()


def test_every_api_gives_the_same_reply(staged, folder, tmp_path):
    image, url = picture(20), data_url(picture(20))
    (path := tmp_path / "a cat.png").write_bytes(saved(image))
    message, greedy = asking(image, "the dog"), {"temperature": 0}
    reply = chat(staged, message, ignore_eos=False)
    text, length = reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]

    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "the dog"}]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 8}
    answer = staged.http.post("/v1/responses", json=body | greedy).json()
    assert answer["output"][0]["content"][0]["text"] == text
    later = {"input": "who", "previous_response_id": answer["id"]}
    assert (
        staged.http.post("/v1/responses/input_tokens", json=later).json()["input_tokens"] > length
    )

    shown = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    body = {"model": str(folder), "input": [{"role": "user", "content": shown}]}
    body["seed"] = 0  # with some, a random model's summary does not end within its context
    compacted = staged.http.post("/v1/responses/compact", json=body)
    assert compacted.status_code == 200, compacted.text
    assert compacted.json()["output"][0]["content"] == shown

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "the dog"}]
    body = {"messages": [{"role": "user", "content": blocks}], "max_tokens": 8}
    assert staged.http.post("/v1/messages", json=body | greedy).json()["content"][0]["text"] == text

    with splitserve.Client(staged.grpc) as client, splitserve.LLM(folder, kv_cache_gb=0.01) as llm:
        for given in (image, path, saved(image), url):
            own = {"role": "user", "content": [{"type": "image", "image": given}, "the dog"]}
            assert client.chat([own], max_tokens=8, **greedy).text == text
        with pytest.raises(splitserve.InvalidRequestError, match="only the HTTP APIs fetch"):
            client.chat([{"role": "user", "content": [{"type": "image", "image": staged.url}]}])
        assert llm.chat([[message]], max_tokens=8, **greedy)[0].text == text

    flags = "chat", "--url", staged.url, "--temperature", "0", "--max-tokens", "8"
    typed = run_command(*flags, typed=f"/image {path}\nthe dog\n").stdout
    assert typed == run_command(*flags, "--image", path, typed="the dog\n").stdout
    assert typed != run_command(*flags, typed="the dog\n").stdout


def test_the_status_page_shows_the_encoder_and_sends_a_picture(staged, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(saved(picture(30)))
    before = encodings(staged)["encode"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_program("chromium")).new_page()
        page.route(
            "**/v1/chat/completions",
            lambda route: route.continue_(
                post_data=route.request.post_data_json | {"max_tokens": 4}
            ),
        )
        page.goto(staged.url)
        expect(page.locator("#encode")).to_contain_text("encode-", timeout=60_000)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        chooser.value.set_files(path)
        page.get_by_label("Message").fill("the dog")
        page.keyboard.press("Enter")
        expect(page.locator(".message.note")).to_contain_text("handoff", timeout=60_000)
        expect(page.locator(".message.user")).to_have_text("[cat.png] the dog")
    assert encodings(staged)["encode"] == before + 1


def test_a_broken_image_gets_400_and_a_large_one_gets_through(staged):
    response = staged.http.post("/v1/chat/completions", json={"messages": [asking(b"GIF89a")]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages")
    padded = saved(picture(30)) + bytes(20 << 20)
    assert output(chat(staged, asking(padded))) == output(chat(staged, asking(picture(30))))


def test_the_encoder_follows_a_weight_update(staged, folder, tmp_path):
    new, message = retrained(folder, tmp_path / "new"), asking(picture(40), "the dog")
    for weights in new, folder:
        assert staged.http.post("/update_weights", json={"weight_dir": str(weights)}).is_success
        eventually(lambda: len({w["weight_version"] for w in staged.workers()}) == 1)
        before = encodings(staged)
        assert output(chat(staged, message)) == alone(weights, message)
        assert encodings(staged) == before | {"encode": before["encode"] + 1}


def test_an_adapter_works_with_images(staged, folder, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config)).save_pretrained(tmp_path)
    body = {"lora_name": "own", "lora_path": str(tmp_path)}
    assert staged.http.post("/v1/load_lora_adapter", json=body).is_success
    oracle, message = SeeingOracle(folder), asking(picture(50), "the dog")
    oracle._model = adapted.merge_and_unload()
    oracle._model.generation_config.eos_token_id = None
    expected, _ = oracle.greedy_with([picture(50)], encoded(served(folder), message).tokens, 8)
    assert output(chat(staged, message, model="own"))[0] == expected != alone(folder, message)[0]


@pytest.mark.parametrize(
    ("victim", "how"),
    [
        ("encode", signal.SIGKILL),
        ("prefill", signal.SIGKILL),
        ("decode", signal.SIGKILL),
        pytest.param("decode", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("encode", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_losing_any_stage_in_mid_request_changes_no_bit(folder, request, victim, how):
    def start(*arguments, **options):
        process = Process(*arguments, **options).__enter__()
        request.addfinalizer(process.__exit__)
        return process

    roles = ["encode", "prefill", "decode", "decode"]
    slowly = {"command": SLOWLY, "env": {"CRAWL": str(folder)}}
    workers = [start(role, folder, "--grpc-port", "0", *SMALL, **slowly) for role in roles]
    encoder, prefill, *decoders = (worker.worker_address() for worker in workers)
    flags = ["--encode-workers", encoder, "--prefill-workers", prefill]
    server = Server(
        start("router", folder, *FREE_PORTS, *flags, "--decode-workers", ",".join(decoders))
    )
    message, count = asking(*map(picture, range(3)), "the dog"), 40

    def busy():
        steps = 3 * (victim == "decode")
        return [w for w in server.workers(victim) if w["running"] and w["steps"] >= steps]

    with server.http, ThreadPoolExecutor() as threads:
        patiently(lambda: all(worker["state"] == "ready" for worker in server.workers()))
        pending = threads.submit(chat, server, message, count)
        os.kill(eventually(busy)[0]["pids"][0], how)
        reply = pending.result()
        assert output(reply) == alone(folder, message, count)
        route, counts = reply["splitserve"], encodings(server)
    if victim == "encode":
        assert counts["prefill"]
    elif victim == "prefill":
        assert not route["prefill_worker"]
    else:
        assert route["failovers"] + route["migrations"] == 1


@pytest.mark.parametrize(
    "family", [f if f == "gemma4" else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_each_family_gives_the_same_bits_with_all_stages_apart(tmp_path, family):
    folder = save_seeing_checkpoint(tmp_path, family)
    with up(
        folder, "--encode", "1", "--prefill-pp", "2", "--decode-block-size", "8", *SMALL
    ) as server:
        for message in asking(picture(0), "who"), asking(*map(picture, (1, 2, 3)), "the dog"):
            assert_handed_off(reply := chat(server, message))
            assert output(reply) == alone(folder, message)
        assert encodings(server) == {"encode": 4, "prefill": 0, "decode": 0}


def test_encoders_are_refused_for_a_model_of_text(tiny):
    assert "takes no images" in run_command("up", tiny, *FREE_PORTS, "--encode", "1").stderr


@pytest.mark.slow
def test_smolvlm_matches_transformers_aggregated_and_with_all_stages_apart():
    (checkpoint := Checkpoint.locate(SMOLVLM)).weight_files()
    folder, flags = checkpoint.folder, ("--dtype", "float32", "--kv-cache-gb", "0.5")
    pictures = [picture(0, (800, 200)), picture(1, (100, 640)), picture(2, (1000, 90))]
    cases = [(asking(*some, "Describe the colours."), some) for some in (pictures[:1], pictures)]
    replies = []
    for stages in ("--prefill", "0"), ("--encode", "1", "--threads", "2"):
        with up(folder, *stages, *flags) as server:
            replies.append([output(chat(server, message, 16)) for message, _ in cases])
            counts = encodings(server)
    assert counts == {"encode": 3, "prefill": 0, "decode": 0}
    assert replies[0] == replies[1]
    oracle, model = SeeingOracle(folder), served(folder)
    for (message, some), (tokens, logprobs) in zip(cases, replies[0], strict=True):
        expected, scores = oracle.greedy_with(some, encoded(model, message).tokens, 16)
        assert tokens == expected
        assert logprobs == pytest.approx(scores.max(dim=1).values.tolist(), abs=1e-3)
