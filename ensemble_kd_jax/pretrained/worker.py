"""The process of a pretrained teacher. It reads pickled requests from standard input, and exits when that closes."""

import contextlib
import os
import pickle
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pretrained.files import ModelFiles
from ensemble_kd_jax.runtime.cpu import allocator
from ensemble_kd_jax.runtime.progress import logger

ReplyKind = Literal["progress", "result", "user_error", "error"]


@dataclass(frozen=True)
class TeacherSettings:
    """A model, and the settings that determine its input."""

    files: ModelFiles
    languages: tuple[str, str]
    prompt: str = ""
    prefix: str = ""


def write_message(stream: Any, message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def read_messages(stream: Any, messages: queue.SimpleQueue[Any], on_close: Callable[[], object]) -> None:
    """Put the messages of `stream` in `messages` from a background thread, which calls `on_close` at the end."""

    def forward_messages() -> None:
        try:
            with stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    messages.put(pickle.load(stream))
        finally:
            on_close()

    threading.Thread(target=forward_messages, daemon=True).start()


def _load_generator(teacher: TeacherSettings, precision: str, core_count: int, *, download_weights: bool) -> Any:
    """Return a `Generator`, or None if its weights are not local. The languages are checked before their download."""
    import transformers

    from ensemble_kd_jax.pretrained.generator import Generator, TextCodec

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    directory = teacher.files.fetch_directory()
    codec = TextCodec(directory, teacher.languages, teacher.prompt, teacher.prefix)
    if not teacher.files.has_local_weights():
        if not download_weights:
            return None
        logger.info(f"Downloading the weights of {teacher.files.name}.")
        if sys.stderr.isatty():
            transformers.logging.enable_progress_bar()
    teacher.files.fetch_weights()
    return Generator(directory, codec, precision, core_count)


def serve_requests() -> None:
    """Answer the first request, for `_load_generator`, with the precision. Each later one is for `translate_lines`."""
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    # The pipe also closes when the parent is killed.
    read_messages(os.fdopen(os.dup(0), "rb"), requests, lambda: os._exit(0))
    replies: BinaryIO = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not corrupt the replies.
    allocator.keep_freed_memory()

    def send_reply(kind: ReplyKind, value: object) -> None:
        write_message(replies, (kind, value))

    try:
        generator = _load_generator(**requests.get())
        send_reply("result", generator and generator.precision)
        while True:
            send_reply(
                "result", generator.translate_lines(*requests.get(), lambda count: send_reply("progress", count))
            )
    except UserError as error:
        send_reply("user_error", str(error))
    except Exception:
        send_reply("error", traceback.format_exc())
