"""The publisher's errors. The native library raises them by name. None holds a secret."""

from forebay._values import Counts, Message


class ForebayError(Exception):
    """The base of the publisher's errors."""


class SettingsError(ForebayError, ValueError):
    """A wrong setting, option or capacity, or a second back-pressure strategy."""


class BrokerError(ForebayError):
    """The broker cannot be used."""

    def __init__(self, text: str, kind: str = "other") -> None:
        super().__init__(text)
        #: What to put right: name, network, tls, credentials, permissions or other.
        self.kind = kind


class PublishError(ForebayError):
    """One message was not published."""

    def __init__(self, text: str, message: Message | None = None) -> None:
        super().__init__(text)
        #: The message as it was given. Only a `PublishTimeoutError` has none.
        self.message = message


class PublisherOverflowError(PublishError):
    """The publisher is at its capacity, and did not accept the message."""


class PublisherTerminatedError(PublishError):
    """The publisher is terminating, and did not accept the message."""


class MessageRejectedError(PublishError):
    """The broker will never take the message as it is."""


class MessageUnsentError(PublishError):
    """The publisher terminated before the message was known to be sent. It may have arrived."""


class PublishTimeoutError(PublishError):
    """The message was accepted and is not confirmed yet. The publisher goes on trying."""


class UndeliveredError(ForebayError):
    """A `with` block ended with messages that were not sent, and no listener was told."""

    def __init__(self, text: str, counts: Counts | None = None) -> None:
        super().__init__(text)
        self.counts = counts
