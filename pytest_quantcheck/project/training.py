"""The training log that the settings name, and the corpus that goes with it."""

from pytest_quantcheck.common.errors import SettingsError
from pytest_quantcheck.common.text import suggestion
from pytest_quantcheck.inputs.training_log import TrainingLog
from pytest_quantcheck.project.calibration import CalibrationData
from pytest_quantcheck.project.project import Project


def read_training_log(project: Project) -> TrainingLog:
    settings = project.settings.training_log
    if not settings:
        raise SettingsError('Set training_log = "trainer_state.json" in quantcheck.toml.')
    return TrainingLog.read(settings.file.path, settings.step, settings.dataset)


def training_corpus(project: Project) -> CalibrationData:
    """The corpus of the training's kind, even if a flag has chosen others for this run."""
    settings, written = project.settings, project.configuration.without_flags.corpus
    assert settings.training_log
    corpora = project.calibration(
        settings.model_copy(update={"corpus": written or settings.corpus})
    )
    if name := settings.training_log.corpus:
        if name not in corpora:
            raise SettingsError(
                f"training_log.corpus: there is no corpus {name!r}. {suggestion(name, corpora)}"
            )
        return corpora[name]
    if len(corpora) > 1 or not (written or settings.corpus):
        raise SettingsError(
            "training_log needs a corpus of the training's kind. Add one to `corpus`, and name it: "
            'training_log = { file = "trainer_state.json", corpus = "NAME" }.'
        )
    return next(iter(corpora.values()))
