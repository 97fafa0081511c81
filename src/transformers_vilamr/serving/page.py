"""The web page of `vilamr serve --ui`."""

import asyncio
import base64
import contextlib
import html
import io
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.routing import Mount

from .. import media
from ..chat.prompts import STRATEGIES, Strategy
from ..errors import InputError
from ..media.audio import open_sound
from .gate import draw_gate, has_gate
from .page_guard import PageGuard
from .requests import check_sizes, to_records
from .worker import Answer, Job, QueueFullError, Text, Worker, is_clients_mistake, log_fault

type Chat = list[dict[str, Any]]
type Files = list[tuple[media.Kind, bytes]]

_NO_COMPARISON = "nothing"
_PREVIEW_EDGE = 512
# An update for every token would take time from the model.
_SECONDS_BETWEEN_UPDATES = 0.1
# Uploads are not sent back, so their links would lead nowhere.
_CSS = "#files .download { display: none; }"
# How often uploads are cleared out, and at what age.
_UPLOAD_SECONDS = (600, 3600)


def add_page(app: FastAPI, worker: Worker, name: str, instruction: str | None = None) -> None:
    """After the app's other routes, since it takes every path that is left."""
    page = _lay_out(_Actions(worker, instruction), name)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    options: dict[str, Any] = {"ssr_mode": False, "mcp_server": False, "run_history": False, "show_error": False}
    gr.mount_gradio_app(app, page, "/", footer_links=[], theme=theme, css=_CSS, **options)
    [mount] = (route for route in app.routes if isinstance(route, Mount))
    mount.app = PageGuard(mount.app, Path(page.GRADIO_CACHE), worker.limits)


def _lay_out(actions: _Actions, name: str) -> gr.Blocks:
    with gr.Blocks(title="ViLaMR", analytics_enabled=False, delete_cache=_UPLOAD_SECONDS, fill_width=True) as page:
        gr.HTML(f"<h2>{html.escape(name)}</h2>")
        with gr.Row():
            with gr.Column(scale=1, min_width=260):
                files = gr.File(label="Images or clips", file_count="multiple", height=130, elem_id="files")
                preview = gr.HTML(elem_id="preview")
                first = gr.Dropdown(list(STRATEGIES), value=actions.worker.prompts.strategy, label="Strategy")
                second = gr.Dropdown([_NO_COMPARISON, *STRATEGIES], value=_NO_COMPARISON, label="Compare with")
            with gr.Column(scale=3):
                with gr.Row():
                    # A reply is text. As Markdown it could show links and images of the model's choosing.
                    chats = [
                        gr.Chatbot(label="Chat", height=430, render_markdown=False, buttons=[], **its)
                        for its in ({"elem_id": "first"}, {"elem_id": "second", "visible": False})
                    ]
                question = gr.Textbox(label="Question", submit_btn=True, stop_btn=True, max_lines=8)
        with gr.Accordion("The gate", open=False, visible=has_gate(actions.worker.model)) as gate_panel:
            gate = gr.HTML(elem_id="gate")

        quiet: dict[str, Any] = {"api_visibility": "undocumented", "show_progress": "hidden"}
        asking = question.submit(
            actions.ask, [question, files, first, second, *chats], [question, *chats], concurrency_limit=None, **quiet
        )
        question.stop(None, cancels=[asking])
        files.change(actions.show, files, [preview, gate, *chats], cancels=[asking], **quiet)
        files.change(lambda: gr.Accordion(open=False), None, gate_panel, **quiet)
        second.change(lambda choice: gr.Chatbot(visible=choice != _NO_COMPARISON), second, chats[1], **quiet)
        gate_panel.expand(actions.show_gate, files, gate, **quiet)
    return page.queue(max_size=actions.worker.limits.requests)


class _Actions:
    def __init__(self, worker: Worker, instruction: str | None) -> None:
        self.worker, self._instruction = worker, instruction

    def show(self, paths: list[str] | None) -> tuple[str, str, Chat, Chat]:
        """Other media start a new chat."""
        with _shown_errors():
            return "".join(_preview(*file) for file in self._read(paths)), "", [], []

    def show_gate(self, paths: list[str] | None) -> str:
        with _shown_errors():
            if not (images := [content for kind, content in self._read(paths) if kind == "image"]):
                return "Drop an image first."
            processor = self.worker.processor.image_processor
            figure, _ = draw_gate(self.worker.model, processor, media.load_image(images[0]))
            figure.savefig(file := io.BytesIO(), format="png")
            return f'<img alt="The gate over the first image" src="{_data_url("image/png", file.getvalue())}">'

    async def ask(
        self, question: str, paths: list[str] | None, first: Strategy, second: Any, left: Chat, right: Chat
    ) -> AsyncIterator[tuple[Any, Any, Any]]:
        """One strategy after the other, so that neither's time includes the other's work."""
        with _shown_errors(), self.worker.place_in_queue():
            files, box = await asyncio.to_thread(self._read, paths), ""
            for side, (strategy, chat) in enumerate([(first, left), (second, right)][: 1 + (second != _NO_COMPARISON)]):
                async with contextlib.aclosing(self._answer(question, files, strategy, chat)) as updates:
                    async for update in updates:
                        yield (box, update, gr.skip()) if side == 0 else (box, gr.skip(), update)
                        box = gr.skip()  # The user may be typing the next question.

    async def _answer(self, question: str, files: Files, strategy: Strategy, chat: Chat) -> AsyncGenerator[Any]:
        row: dict[str, Any] = {"question": question, "history": _history(chat), "instruction": self._instruction}
        row |= {f"{wanted}s": [content for kind, content in files if kind == wanted] for wanted in ("image", "audio")}
        job = Job(records=await asyncio.to_thread(to_records, row), strategy=strategy, streams=True)
        job.max_new_tokens = min(job.max_new_tokens, self.worker.limits.new_tokens)
        job.max_description_tokens = min(job.max_description_tokens, self.worker.limits.new_tokens)
        start, texts = time.perf_counter(), {"description": "", "reply": ""}

        def shown(label: str) -> gr.Chatbot:
            added: Chat = [{"role": "user", "content": question}]
            if texts["description"] and not any(message.get("metadata") for message in chat):
                added.append(
                    {"role": "assistant", "content": texts["description"], "metadata": {"title": "Description"}}
                )
            added += [{"role": "assistant", "content": texts["reply"]}] * bool(texts["reply"])
            # Even without Markdown, Gradio reads a message as HTML.
            messages: Any = chat + [one | {"content": html.escape(one["content"], quote=False)} for one in added]
            return gr.Chatbot(messages, label=label)

        with self.worker.running(job) as ticket:
            while not isinstance(event := await ticket.next_event(), Answer):
                if isinstance(event, Text):
                    texts[event.stage] += event.text
                if not ticket.has_event:
                    yield shown(strategy)
                    await asyncio.sleep(_SECONDS_BETWEEN_UPDATES)
        reply, seconds = event.reply, time.perf_counter() - start
        texts["reply"] = reply.text
        yield shown(f"{reply.strategy}: {seconds:.1f} s" + ", cut off" * (reply.finish_reason == "length"))

    def _read(self, paths: list[str] | None) -> Files:
        limits, files = self.worker.limits, list[tuple[media.Kind, bytes]]()
        if len(paths or ()) > limits.media:
            raise InputError(f"there are over {limits.media} files. Remove some.")
        for path in map(Path, paths or ()):
            if not path.is_file():
                raise InputError("uploads are kept for an hour. Drop the file again.")
            files.append((_kind_of(content := path.read_bytes()), content))
        check_sizes(files, limits)
        return files


def _kind_of(content: bytes) -> media.Kind:
    """`media.media_kind` would decode an image before its size is checked."""
    with contextlib.suppress(InputError), open_sound(content):
        return "audio"
    return "image"


def _history(chat: Chat) -> Chat:
    """The questions that got a reply, with those replies."""
    turns = [
        {
            "role": message["role"],
            "content": html.unescape("".join(part.get("text", "") for part in message["content"])),
        }
        for message in chat
        if not message.get("metadata")
    ]
    pairs = itertools.pairwise(turns)
    return [turn for pair in pairs if (pair[0]["role"], pair[1]["role"]) == ("user", "assistant") for turn in pair]


def _preview(kind: media.Kind, content: bytes) -> str:
    if kind == "audio":
        return f'<audio controls src="{_data_url("audio/wav", content)}"></audio>'
    image = media.load_image(content)
    image.thumbnail((_PREVIEW_EDGE, _PREVIEW_EDGE))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    url = _data_url("image/jpeg", file.getvalue())
    return f'<img alt="Your image" style="max-height: 200px; margin: auto" src="{url}">'


def _data_url(mime_type: str, content: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


@contextlib.contextmanager
def _shown_errors() -> Iterator[None]:
    """Gradio would print an error's words, which may quote a prompt."""
    try:
        yield
    except Exception as error:
        if is_clients_mistake(error) or isinstance(error, QueueFullError):
            message = f"This cannot be answered: {getattr(error, 'reason', error)}"
        else:
            log_fault(error)
            message = f"The server failed with a {type(error).__name__}. Its log has the details."
        raise gr.Error(html.escape(message), print_exception=False) from None
