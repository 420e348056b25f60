"""The Python clients, and the options and results that the offline engine shares with them."""

from splitserve.client.errors import AuthenticationError as AuthenticationError
from splitserve.client.options import ChatOptions as ChatOptions
from splitserve.client.options import Options as Options
from splitserve.client.remote import AsyncClient as AsyncClient
from splitserve.client.remote import Client as Client
from splitserve.client.results import Choice as Choice
from splitserve.client.results import Delta as Delta
from splitserve.client.results import Event as Event
from splitserve.client.results import Logprob as Logprob
from splitserve.client.results import Result as Result
from splitserve.client.results import Route as Route
from splitserve.client.results import ToolCall as ToolCall
from splitserve.client.results import Usage as Usage
from splitserve.client.streams import AsyncStream as AsyncStream
from splitserve.client.streams import Stream as Stream
from splitserve.common.base.errors import ContextLengthError as ContextLengthError
from splitserve.common.base.errors import InvalidRequestError as InvalidRequestError
from splitserve.common.base.errors import OverloadedError as OverloadedError
from splitserve.common.base.errors import RequestError as RequestError
from splitserve.common.base.errors import StartupError as StartupError
from splitserve.common.base.errors import UnavailableError as UnavailableError
from splitserve.common.base.errors import UnknownModelError as UnknownModelError
from splitserve.router.core.errors import DeadlineError as DeadlineError
