# Models of the protocols. docs/development.md says what each checks.
load(":spin.bzl", "spin_test")

spin_test(
    name = "mailbox_test",
    bugs = {
        "BUG_CLOSE_NOT_ATOMIC": "RANKS=2 CLOSES",
        "BUG_ESCAPE_BYTE_IGNORED": "RANKS=2 ESCAPES",
        "BUG_ESCAPE_BYTE_NOT_EMPTIED": "RANKS=2 ESCAPES",
        "BUG_FAILURE_FORGOTTEN": "RANKS=2 FAULTS=1",
        "BUG_HEADERS_OF_SENDERS_ONLY": "RANKS=3 WORDS=1",
        "BUG_NEXT_KERNEL_BEFORE_TICKET": "RANKS=2 ESCAPES",
        "BUG_NOT_EMPTIED": "RANKS=2 ESCAPES",
        "BUG_NO_DEPENDENCY_WAIT": "RANKS=2 ESCAPES",
        "BUG_NO_ESCAPE": "RANKS=2 ESCAPES",
        "BUG_ONE_HEADER_SLOT": "RANKS=2 ESCAPES",
        "BUG_ONE_MAILBOX": "RANKS=2 ESCAPES",
        "BUG_POLLS_ONE_WORD": "RANKS=2 ESCAPES",
        "BUG_SIZE_NOT_COMPARED": "RANKS=2 ROOTS=2 MISMATCH",
        "BUG_TAG_IN_ONE_WORD": "RANKS=2 ESCAPES",
        "BUG_TAG_IS_PARITY": "RANKS=2 ESCAPES",
    },
    deep = [
        "RANKS=2 ROOTS=2 ESCAPES MISMATCH FAULTS=1",
        "RANKS=2 FAULTS=2 CLOSES",
        "RANKS=3 WORDS=1 ROOTS=2 ESCAPES",
        "RANKS=3 WORDS=1 ROOTS=0 MISMATCH",
        "RANKS=3 WORDS=1 FAULTS=1",
    ],
    model = "mailbox.pml",
)

spin_test(
    name = "survivors_test",
    bugs = {
        "BUG_ANY_REFUSAL_IS_DEATH": "RANKS=3 CRASHES=2 FOREIGN=1",
        "BUG_HALF_IS_A_QUORUM": "RANKS=2 CRASHES=1 PARTITION QUORUM",
        "BUG_NOTICE_NOT_AWAITED": "RANKS=3 CRASHES=2 FOREIGN=1",
        "BUG_NO_FIRST_STEP": "RANKS=3 CRASHES=2 FOREIGN=1",
        "BUG_NO_NOTICE": "RANKS=3 CRASHES=2 FOREIGN=1",
        "BUG_QUEUE_READ_FIRST": "RANKS=3 CRASHES=2 FOREIGN=1",
        "BUG_QUORUM_IGNORED": "RANKS=3 CRASHES=2 PARTITION QUORUM",
        "BUG_SECOND_TRY": "RANKS=3 CRASHES=2 FOREIGN=1",
    },
    deep = [
        "RANKS=4 CRASHES=2 FOREIGN=1",
        "RANKS=4 CRASHES=2 PARTITION QUORUM",
    ],
    model = "survivors.pml",
)
