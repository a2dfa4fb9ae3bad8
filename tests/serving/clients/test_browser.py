"""The status page in Chromium, which must be on the PATH."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving import models

HOSTILE = "<img src=x onerror=\"document.title='broken'\">" + "long" * 50
ROW = {"inputs": [{"name": HOSTILE, "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}], "id": HOSTILE}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_follows_the_server_and_keeps_names_as_text(browser, server, repository, name, width, tmp_path):
    model = models.affine()
    for node in model.graph.node:
        node.input[:] = [HOSTILE if each == "x" else each for each in node.input]
    model.graph.input[0].name = HOSTILE
    models.save(model, repository / f"{name}.onnx")
    context = browser.new_context(
        viewport={"width": width, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    )
    page, asked, complaints = context.new_page(), set(), []
    page.on("request", lambda request: asked.add(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(f"http://{server.http}/")

    assert server.request("POST", f"/v2/repository/models/{name}/load").status == 200
    section = page.locator("section", has=page.get_by_role("heading", name=name))
    expect(section.get_by_role("cell", name=HOSTILE)).to_have_count(1, timeout=30_000)
    assert server.request("POST", f"/v2/models/{name}/infer", ROW).status == 200
    expect(section.locator("dl div", has_text="Answered").locator("dd")).to_have_text("1", timeout=30_000)
    expect(section.get_by_role("cell", name=HOSTILE)).to_have_count(2)

    section.get_by_role("button", name="Copy").click()
    assert f"/v2/models/{name}/versions/1/infer" in page.evaluate("navigator.clipboard.readText()")
    assert (page.title(), page.locator("img").count(), complaints) == ("Foxfire", 0, [])
    assert asked == {f"http://{server.http}/"}
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.screenshot(path=tmp_path / "page.png", full_page=True)
    context.close()
