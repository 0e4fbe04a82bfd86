"""A chat page that shows the vote as it runs, with an "answer now" button.

pip install fastapi uvicorn websockets
python examples/chat.py http://localhost:8000/v1 MODEL     # then open http://localhost:8001

A WebSocket lets the handler send from inside ``async with``. A streaming response would have to
yield there, inside a cancel scope, which is unsafe.
"""

import sys
from contextlib import suppress
from pathlib import Path

import anyio
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse

from asyncstop import AsyncstopError, Controller
from asyncstop.answers import FinalAnswer
from asyncstop.backends import OpenAICompatible
from asyncstop.records import as_data


async def vote(llm, page):
    question = await page.receive_text()
    source = llm.chat(f"{question}\n\n{FinalAnswer.instruction}")

    async def listen():
        await page.receive()  # The button or a closed tab: either way, close the model's streams.
        run.answer_now()

    async with Controller(source) as run, anyio.create_task_group() as tasks:
        tasks.start_soon(listen)
        with suppress(WebSocketDisconnect):
            try:
                async for snapshot in run.snapshots():
                    await page.send_json(as_data(snapshot))
            except AsyncstopError as error:
                await page.send_json({"error": str(error)})
        tasks.cancel_scope.cancel()


def create_app(base_url, model):
    llm = OpenAICompatible(base_url, model=model)
    app = FastAPI()
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])

    @app.get("/")
    async def index():
        return FileResponse(Path(__file__).with_suffix(".html"))

    @app.websocket("/vote")
    async def socket(page: WebSocket):
        # Browsers let any site open a WebSocket, and it would be spending your key.
        if page.headers.get("origin") != f"http://{page.headers['host']}":
            return await page.close()
        await page.accept()
        with suppress(WebSocketDisconnect):
            return await vote(llm, page)

    return app


if __name__ == "__main__":
    import uvicorn

    uvicorn.run(create_app(*sys.argv[1:3]), port=8001)
