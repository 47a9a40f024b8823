"""A Gradio chat page. It loads nothing from the internet, and shows all text as text."""

from collections.abc import AsyncIterator
from typing import Any

import gradio
from fastapi import FastAPI
from fastapi.responses import RedirectResponse

from tpuctl.spec.host import CHAT_ROUTE
from tpuctl_workloads.decode.requests import Request
from tpuctl_workloads.serve.errors import ApiError
from tpuctl_workloads.serve.routes import chat_requests
from tpuctl_workloads.serve.schema import ChatBody, Sampling
from tpuctl_workloads.serve.service import Service

_NO_TEMPLATE = "This model has no chat template, so it continues each message as text."
_CSS = ".message { white-space: pre-wrap; }"


def add_chat_page(app: FastAPI, service: Service) -> None:
    async def reply(
        message: str, history: list[dict[str, Any]], model: str, system: str, temperature: float, most: int
    ) -> AsyncIterator[str]:
        settings: dict[str, Any] = {"model": model, "temperature": temperature, "max_tokens": most}
        turns = (
            [{"role": "system", "content": system}] * bool(system) + history + [{"role": "user", "content": message}]
        )
        try:
            if service.encoder.has_chat_template:
                requests = await chat_requests(service, ChatBody.model_validate(settings | {"messages": turns}))
            else:
                requests = await service.requests(Sampling.model_validate(settings), [message], Request([], 0))
            with service.answering(requests) as answers:
                text = ""
                async for _, update in answers:
                    yield (text := text + update.text)
        except ApiError as error:
            raise gradio.Error(error.message, print_exception=False) from None

    most = max(service.length // 2, 1)
    with gradio.Blocks(title=service.name, analytics_enabled=False, fill_height=True) as page:
        settings = [
            gradio.Dropdown(list(service.models), value=service.name, label="Model", render=False),
            gradio.Textbox(label="System prompt", visible=service.encoder.has_chat_template, render=False),
            gradio.Slider(0, 2, value=0.7, step=0.05, label="Temperature", render=False),
            gradio.Slider(1, most, value=min(512, most // 2 or 1), step=1, label="Most new tokens", render=False),
        ]
        gradio.ChatInterface(
            reply,
            chatbot=gradio.Chatbot(label=service.name, render_markdown=False, scale=1, render=False),
            description=None if service.encoder.has_chat_template else _NO_TEMPLATE,
            additional_inputs=settings,  # type: ignore[arg-type]
            additional_inputs_accordion=gradio.Accordion("Settings", open=False, render=False),
            concurrency_limit=None,
            analytics_enabled=False,
            api_visibility="private",
        )
    app.get("/")(lambda: RedirectResponse(f"{CHAT_ROUTE}/"))
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    gradio.mount_gradio_app(
        app, page, CHAT_ROUTE, theme=theme, css=_CSS, footer_links=[], ssr_mode=False, max_file_size=1
    )
