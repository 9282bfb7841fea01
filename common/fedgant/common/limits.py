"""The limits on what fedgant takes, which docs/failures.md and docs/protocol.md list for users."""

MAX_CLIENTS = 10_000
MIN_SUMMED = 3
"""The fewest diffs in a sum under secure aggregation. Of two, each would learn the other's."""
MAX_MASKING_CLIENTS = 100
"""The most in a round with secure aggregation, in which each masks with every other."""
MAX_NAME_LENGTH = 100
MAX_IMAGES = 10**12
"""The most images that one client may claim to hold."""
MAX_EPOCHS = 100_000
"""The most epochs whose losses may come with one diff."""
MAX_LABEL_LENGTH = 1024
"""The longest ticket, or health request."""
MAX_FINGERPRINT_LENGTH = 128

MAX_IMAGE_PIXELS = 120_000_000
"""Decoding an image of this size takes up to a gigabyte."""
MAX_COSTLY_IMAGE_PIXELS = 40_000_000
"""The same, for the kinds of file that take up to three times the memory."""
MAX_IMAGE_SIDE = 65_535
MAX_DEFLATED_DICOM_BYTES = 256 << 20
MAX_NPZ_IMAGES = 10_000_000
MAX_NPZ_LABEL_BYTES = 1 << 30
MAX_TABLE_BYTES = 256 << 20
MAX_TABLE_ROWS = 2_000_000
MAX_TABLE_CELLS = 20_000_000
MAX_FILES_SEARCHED = 3_000_000
"""The most files below a table, among which its ids are looked up."""
MAX_MULTI_LABELS = 1 << 27
"""Images times classes, in multi-label data. As many take a gigabyte."""

MAX_MODEL_BYTES = 16 << 30
MAX_SAMPLE_BATCH_BYTES = 1 << 30
MAX_REPORT_BYTES = 512 << 20
MAX_RECEIPT_BYTES = 256 << 20

MAX_CALLS_PER_INVITE = 32
"""The most calls in flight for one invite. A client has two: its heartbeat, and a transfer."""
MAX_HEALTH_CALLS = 256
STALL_SECONDS = 300.0
"""The longest wait for a caller's next message. A small chunk takes this long at 14 kbit/s."""


def max_plaintext_calls(clients: int) -> int:
    """The most calls that may be in flight from all callers without an invite together."""
    return 4 * clients + 256


def max_connections(clients: int) -> int:
    """The most connections that one listener takes."""
    return 2 * clients + 1024


MOST_CHANGES = 8
"""The rounds that a client can catch up on by sparse changes. More outweigh the whole model."""
