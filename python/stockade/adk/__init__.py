"""Stockade as the code executor of a Google ADK agent."""

try:
    import google.adk  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("stockade.adk needs google-adk. Install the package with its extra: [adk]") from error

from ._executor import StockadeCodeExecutor

__all__ = ["StockadeCodeExecutor"]
