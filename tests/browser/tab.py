"""Opens the status page in headless Chromium, and checks what must hold in every state."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

SIZES = {"desktop": {"width": 1120, "height": 800}, "phone": {"width": 360, "height": 740}}
SCHEMES = ("light", "dark")
# With these, Chromium can reach no host that has a name, even for its own services.
FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
FIND_FLAWS = Path(__file__).with_name("flaws.js").read_text()

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"the status page's tests need one of these on PATH: {', '.join(names)}"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=FLAGS) as browser,
    ):
        yield browser


class Tab:
    def __init__(self, browser):
        self.page = page = browser.new_page(viewport=SIZES["desktop"])
        self.errors, self.requested, self._own_urls = [], set(), set()
        self.may_lose_connection = False
        page.on("console", self._note_message)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("request", lambda request: self.requested.add(request.url))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.context.close()

    def open(self, supervisor, path="/"):
        supervisor.until()
        url = f"http://127.0.0.1:{supervisor.port + 1000}{path}"
        self._own_urls |= {url, f"{url.rstrip('/')}/status"}
        self.page.goto(url)

    def headline(self, text):
        expect(self.page.locator("#headline")).to_have_text(text)

    def shows(self, selector, *texts):
        for text in texts:
            expect(self.page.locator(selector)).to_contain_text(text, use_inner_text=True)

    def lacks(self, selector):
        expect(self.page.locator(selector)).to_have_count(0)

    def open_details(self):
        for summary in self.page.locator("details:not([open]) > summary").element_handles():
            summary.click()

    def looks(self):
        """Show the page at each width and in each colour scheme, and yield the name of each."""
        for name, size in SIZES.items():
            self.page.set_viewport_size(size)
            for scheme in SCHEMES:
                self.page.emulate_media(color_scheme=scheme)
                yield f"{name}-{scheme}"

    def assert_is_sound(self):
        for look in self.looks():
            assert self.page.evaluate(FIND_FLAWS) == [], look
        assert self.errors == []
        assert self.requested <= self._own_urls

    def _note_message(self, message):
        # Chromium itself logs each request that fails, and a page cannot prevent that.
        is_excused = self.may_lose_connection and message.text.startswith("Failed to load resource")
        if message.type in {"error", "warning"} and not is_excused:
            self.errors.append(message.text)
