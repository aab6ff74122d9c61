"""Refuse the settings that the run's task cannot use."""

from clients.common.errors import InputError, quoted
from clients.protocol.problems import CLASSIFICATION, LANGUAGE, REGRESSION
from fugas_app.settings.keys import Settings

_TASKS_OF_KEYS = {
    "data.classes": (CLASSIFICATION,),
    "data.label-map": (CLASSIFICATION,),
    "forget-classes": (CLASSIFICATION,),
    "backdoor.plant": (CLASSIFICATION,),
    "exact.balanced": (CLASSIFICATION,),
    "canaries.count": (CLASSIFICATION, REGRESSION, LANGUAGE),
    "data.prompt-column": (LANGUAGE,),
    "finetune.last-blocks": (LANGUAGE,),
}
"""The settings that only some tasks can use."""


def _check_language(settings: Settings) -> None:
    data = settings.data
    if not settings.model.startswith("hf:") or not data.text_column:
        raise InputError(
            f"task={LANGUAGE} needs a causal model as model=hf:NAME, and data.text-column. The "
            f"preset {LANGUAGE} sets both."
        )
    if data.prompt_column == data.text_column:
        raise InputError("data.prompt-column and data.text-column must be two columns.")
    if settings.tracer.strength:
        raise InputError(
            "a language model takes no tracer. Set tracer.strength=0, and use canaries.count."
        )
    if settings.finetune.mode == "head" or settings.finetune.head_gain != 1:
        raise InputError(
            "a language model has no head of its own. Set finetune.mode to lora or full, and "
            "unset finetune.head-gain."
        )


def check_task(settings: Settings) -> None:
    """Raise an error that names the first setting which does not go with `task`."""
    task, values = settings.task, settings.flat()
    for key, tasks in _TASKS_OF_KEYS.items():
        if values[key] and task not in tasks:
            raise InputError(
                f"{key} is for the task {' or '.join(tasks)}, and the task is {quoted(task)}. "
                "Unset it."
            )
    if task == CLASSIFICATION:
        return
    if task != REGRESSION and (settings.is_exact or "exact" in settings.methods):
        raise InputError(f"an exact head is for {CLASSIFICATION} and {REGRESSION}, not for {task}.")
    if settings.data.split in ("shards", "overlap"):
        raise InputError(f"data.split={settings.data.split} needs classes, and {task} has none.")
    if task != REGRESSION and settings.data.augment:
        raise InputError(f"data.augment would move the inputs of {task}, and not its targets.")
    if task == LANGUAGE:
        _check_language(settings)
    elif settings.is_pretrained and not settings.is_exact:
        raise InputError(
            f"model={settings.model} can be fine-tuned only for {CLASSIFICATION} or {LANGUAGE}. "
            "Give a model of your own, or for a regression set train.mode=exact."
        )
