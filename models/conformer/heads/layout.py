"""The layouts of the heads' input, state and output, shared by the host, `ops` and `kernels`."""

from enum import IntEnum

NO_TOKEN = -1

# A row of `keywords` holds one stream's automaton as int32 entries. State s has a header at index
# s * `STATE_ALIGNMENT`, followed by its edges. The bit fields, most significant first, are:
#   header: edge count, fallback state
#   edge:   boost level, token, next state
# States are ordered by the length of their match. Every chain of fallbacks ends at `ROOT_STATE`.
ROOT_STATE = 0
STATE_ALIGNMENT = 2  # in entries
STATE_BITS = 14
TOKEN_BITS = 15
LEVEL_SHIFT = STATE_BITS + TOKEN_BITS
STATE_MASK = (1 << STATE_BITS) - 1
TOKEN_MASK = (1 << TOKEN_BITS) - 1
MAX_BOOST_LEVEL = 7  # also the mask of the level's three bits
MAX_KEYWORD_ENTRIES = STATE_ALIGNMENT << STATE_BITS  # per stream


class StateRow(IntEnum):
    """The rows of `decode_state`, an int32 tensor [len(StateRow), batch] updated in place."""

    SLOT = 0  # the stream's row in the pool
    CURSOR = 1  # the next frame to decode, as an index into the slot's frames
    END = 2  # the number of valid frames in the slot
    HAS_KEYWORDS = 3  # 1 if the slot's row of `keywords` is in use, or else 0
    # RNN-T: the number of tokens emitted at the cursor's frame so far.
    # CTC: 0 after a blank frame, or else 1 + the boost level of the previous frame's label.
    RUN_STATE = 4
    LAST_TOKEN = 5  # `NO_TOKEN` until a token has been emitted
    KEYWORD_STATE = 6  # the automaton's state


INPUT_ROWS = slice(0, StateRow.RUN_STATE)  # set by the host at every step
PERSISTENT_ROWS = slice(StateRow.RUN_STATE, None)  # kept in the pool between steps


class DecodeColumn(IntEnum):
    """The columns of a head's input [batch, len(DecodeColumn)]. It starts with `INPUT_ROWS`."""

    SLOT = StateRow.SLOT.value
    CURSOR = StateRow.CURSOR.value
    END = StateRow.END.value
    HAS_KEYWORDS = StateRow.HAS_KEYWORDS.value
    POSITION = 4  # the frames that earlier steps encoded; 0 resets the slot's decoder state


class EmissionColumn(IntEnum):
    """The last axis of a float32 tensor of emissions, each the result of one decoding attempt."""

    TOKEN = 0  # or `NO_TOKEN`
    FRAME = 1  # an index into the slot's frames
    LOGPROB = 2  # before keyword boosting
