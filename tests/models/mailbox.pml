// One lane of every rank, running an endless series of pushing collectives: the tickets and headers
// of kernels/cuda/lane.h, the mailbox of mailbox.h, and the closing of a lane in control.cu.
//
// What is checked:
//   - a call succeeds only if every rank has made the same call, and then with that call's bits;
//   - a mismatch is reported only between ranks that differ, and needs no timeout to be found;
//   - no two stores to one word race;
//   - no kernel issues a load or a store once its host has seen the closed lane idle;
//   - nothing waits for ever, and nothing needs a timeout unless a rank has failed or closed.
//
// Memory. Each word moves on its own. A store is held back until the reader polls that word, which
// may then see the old value or the new, or at the latest until the storing kernel ends. So a block
// issues all its sends in one step, and that stands for every later time and every order. A poll
// that finds nothing changes nothing, so it is a guard and not a loop, and a hang is a deadlock.
//
// A lane counts as idle before its last kernel has ended, so a store that is already issued may be
// performed later. An eager call is also waited for by a count that it releases; a replay is not.
//
// Left out: barriers and so calls of several rounds, two-shot's second trip, and the second half of
// the header, which only the chunked kernel uses. The simulator runs those.
//
// Parameters:
//   RANKS     2 or 3
//   WORDS     in a header and in a vector: 2, or 1 to make room for more ranks
//   ROOTS     how many ranks may be the root of a broadcast: 0, 1 or 2
//   ESCAPES   rank 0's data may look empty, or escaped
//   MISMATCH  ranks may make different calls
//   FAULTS    how many ranks may stop for good, or give up as on an abort, at any step of a call
//   CLOSES    rank 0's host closes the lane at any time
//   BUG_*     a known bug, which the search must find

#ifndef WORDS
#define WORDS 2
#endif
#ifndef ROOTS
#define ROOTS 1
#endif
#ifndef FAULTS
#define FAULTS 0
#endif

#define PEERS (RANKS - 1)
#define PEER(d) ((rank + 1 + (d)) % RANKS)  // To that peer, this rank is number PEERS - 1 - d.

// Tickets and tags wrap after this many calls, and not after 2^31 and 128.
#define EPOCHS 4
#define CLOSED 1
#define STEP 2
#define ADVANCE(counter) counter = (counter + STEP) % (EPOCHS * STEP)
#define PARITY (ticket / STEP % 2)
#ifdef BUG_TAG_IS_PARITY
#define TAG (1 + PARITY)
#else
#define TAG (1 + ticket / STEP)
#endif

// The epochs are alike, so trouble starts in only one: in the first call, or any fourth after it.
#define MAY_FAIL (rank < FAULTS && call == 0)
#ifdef MISMATCH
#define MAY_DIFFER (call == 0)
#else
#define MAY_DIFFER false
#endif

// A signature is a root, or 0 if all ranks send, and a size of one vector or none.
#define ROOT(signature) ((signature) >> 1)
#define SENDS(r) (signature % 2 == 1 && (ROOT(signature) == 0 || ROOT(signature) == (r) + 1))
#define SIGNATURE_WORD(w) (WORDS == 1 -> signature : (w == 0 -> ROOT(signature) : signature % 2))

// A data word is one of these tops, and then the number of its call. Here 0 is the empty word.
#define EMPTY_TOP 0
#define ESCAPED_TOP 1
#define PLAIN_TOP 2
#define TOP(word) ((word) >> 2)
#define DATA_WORD(tops, w) (((tops) >> 2 * (w) & 3) << 2 | call)

// The places that a rank has for each peer and parity. An item is d * PLACES plus one of these. An
// escape byte is 1 more than the mask of changed words.
#define HEADER 0
#define VECTOR 2
#define ESCAPE 4
#define PLACES 5
#define IS_HEADER(item) ((item) % PLACES < VECTOR)
#define IS_ESCAPE(item) ((item) % PLACES == ESCAPE)
#define WORD_OF(item) ((item) % PLACES % 2)
#define BOTH(d, place) (((1 << WORDS) - 1) << (d) * PLACES + (place))
#if defined(BUG_ONE_MAILBOX)
#define SIDE(item) (IS_HEADER(item) -> PARITY : 0)
#elif defined(BUG_ONE_HEADER_SLOT)
#define SIDE(item) (IS_HEADER(item) -> 0 : PARITY)
#else
#define SIDE(item) PARITY
#endif
#define INBOX(r, item) (((r) * 2 + SIDE(item)) * PEERS * PLACES + (item))
#define OUTBOX(d, place) INBOX(PEER(d), (PEERS - 1 - (d)) * PLACES + (place))

// Whether a poll of an item accepts a value.
#if defined(BUG_TAG_IN_ONE_WORD)
#define UNCHECKED(item) ((item) % PLACES == HEADER + 1)
#elif defined(BUG_POLLS_ONE_WORD)
#define UNCHECKED(item) ((item) % PLACES == VECTOR + 1)
#else
#define UNCHECKED(item) false
#endif
#define ARRIVED(item, value) \
  (UNCHECKED(item) || (IS_HEADER(item) -> (value) >> 3 == TAG : \
                       (IS_ESCAPE(item) -> (value) != 0 : TOP(value) != EMPTY_TOP)))

#define MEMORY_SIZE (RANKS * 2 * PEERS * PLACES)
byte memory[MEMORY_SIZE];
byte held[MEMORY_SIZE];    // A store that has been issued and not performed,
byte holder[MEMORY_SIZE];  // and 1 more than the process that issued it, or 0.

// LaneState and Progress.
byte next_ticket[RANKS];
byte left[RANKS];
bool failed[RANKS];

// The stream: the number of the kernel that may start, and of the first that has not ended.
byte allowed[RANKS];
byte running[RANKS];
bool stopped[RANKS];
bool unmapped[RANKS];

// The truth, which the protocol never reads: the call that a peer made, until this rank ends it.
byte made[RANKS * PEERS * EPOCHS];
#define MADE(r, d) made[((r) * PEERS + (d)) * EPOCHS + call]
#define RECORD(signature, tops) (128 | (signature) << 4 | (tops))
#define SIGNATURE_IN(record) ((record) >> 4 & 7)
#define PEER_AGREES(d) (MADE(rank, d) != 0 && SIGNATURE_IN(MADE(rank, d)) == signature)
bool excused;  // Whether something has happened that only a timeout can reveal.

inline Perform() {
  memory[address] = held[address];
  held[address] = 0;
  holder[address] = 0
}

// Two stores held for one word could be performed in either order. This is a macro because Spin
// garbles long arguments of an inline.
#define STORE(to, stored)       \
  address = to;                 \
  assert(!unmapped[rank]);      \
  assert(holder[address] == 0); \
  held[address] = stored;       \
  holder[address] = _pid + 1

inline ChooseCall() {
  if
  :: ROOTS > 0 -> signature = 1 << 1
  :: ROOTS > 1 -> signature = 2 << 1
  :: signature = 0
  fi;
  if
  :: signature++
  :: skip
  fi;
  for (d : 0 .. PEERS - 1) {
    signature = (!MAY_DIFFER && MADE(rank, d) != 0 -> SIGNATURE_IN(MADE(rank, d)) : signature)
  }
  for (w : 0 .. WORDS - 1) {
    if
#ifdef ESCAPES
    :: rank == 0 && SENDS(rank) -> tops = tops | EMPTY_TOP << 2 * w
    :: rank == 0 && SENDS(rank) -> tops = tops | ESCAPED_TOP << 2 * w
#endif
    :: tops = tops | PLAIN_TOP << 2 * w
    fi
  }
}

// Mailbox::Send.
inline SendVector() {
  for (w : 0 .. WORDS - 1) {
    value = DATA_WORD(tops, w);
#ifndef BUG_NO_ESCAPE
    if
    :: TOP(value) == EMPTY_TOP -> value = value | ESCAPED_TOP << 2; changed = changed | 1 << w
    :: else
    fi;
#endif
    escapes = escapes || TOP(value) == ESCAPED_TOP;
    STORE(OUTBOX(d, VECTOR + w), value)
  }
  if
  :: escapes -> STORE(OUTBOX(d, ESCAPE), 1 + changed)
  :: else
  fi;
  value = 0; changed = 0; escapes = false
}

// Lane::Enter and the workers' sends. A block has threads enough to wait for everything at once.
inline Begin() {
  for (d : 0 .. PEERS - 1) {
    assert(MADE(PEER(d), PEERS - 1 - d) == 0);  // The record has room while no rank runs far ahead.
    MADE(PEER(d), PEERS - 1 - d) = RECORD(signature, tops);
    for (w : 0 .. WORDS - 1) {
      STORE(OUTBOX(d, HEADER + w), TAG << 3 | SIGNATURE_WORD(w))
    }
    if
    :: SENDS(rank) -> SendVector()
    :: else
    fi;
#ifdef BUG_HEADERS_OF_SENDERS_ONLY
    awaited = awaited | (SENDS(PEER(d)) -> BOTH(d, HEADER) : 0);
#else
    awaited = awaited | BOTH(d, HEADER);
#endif
    awaited = awaited | (SENDS(PEER(d)) -> BOTH(d, VECTOR) : 0)
  }
  tops = 0; address = 0; d = 0; w = 0
}

// Lane::IsSignature, a word at a time. A word that has been read keeps its tag, but here its
// signature becomes one that no call has: that saves states, and a second use is a false mismatch.
inline TakeHeader() {
  memory[address] = value | 7;
#ifdef BUG_SIZE_NOT_COMPARED
  differs = differs | (w == 0 && (value & 7) != SIGNATURE_WORD(w)) << d;
#else
  differs = differs | ((value & 7) != SIGNATURE_WORD(w)) << d;
#endif
  if
  :: (awaited & BOTH(d, HEADER)) == 0 && (differs >> d & 1) ->
     assert(MADE(rank, d) != 0 && !PEER_AGREES(d));  // The peer that is blamed does differ.
     failed[rank] = true;
     ok = false
  :: else
  fi
}

// Mailbox::Receive. Once all peers' vectors are there, it empties them and looks for escapes.
inline TakeVector() {
  got[d * 2 + w] = value;
  if
  :: (awaited & (BOTH(0, VECTOR) | BOTH(1, VECTOR))) == 0 ->
     for (d : 0 .. PEERS - 1) {
       for (w : 0 .. WORDS - 1) {
         if
         :: SENDS(PEER(d)) ->
#ifndef BUG_NOT_EMPTIED
            STORE(INBOX(rank, d * PLACES + VECTOR + w), 0);
#endif
#ifndef BUG_ESCAPE_BYTE_IGNORED
            awaited = awaited | (TOP(got[d * 2 + w]) == ESCAPED_TOP) << d * PLACES + ESCAPE;
#endif
            skip
         :: else
         fi
       }
     }
  :: else
  fi
}

// Mailbox::Unescape.
inline TakeEscape() {
#ifndef BUG_ESCAPE_BYTE_NOT_EMPTIED
  STORE(INBOX(rank, item), 0);
#endif
  for (w : 0 .. WORDS - 1) {
    got[d * 2 + w] = ((value - 1) >> w & 1 -> got[d * 2 + w] & 3 : got[d * 2 + w])
  }
}

// The steps in which a poll of an item can make a difference.
#define POLL(i) \
  :: (awaited >> i & 1) && ARRIVED(i, memory[INBOX(rank, i)]) -> item = i \
  :: (awaited >> i & 1) && holder[INBOX(rank, i)] != 0 -> item = i; performs = true

inline Poll() {
  if
  POLL(0) POLL(1) POLL(2) POLL(3) POLL(4)
#if RANKS == 3
  POLL(5) POLL(6) POLL(7) POLL(8) POLL(9)
#endif
  fi;
  d_step {
    assert(!unmapped[rank]);
    address = INBOX(rank, item);
    if
    :: performs -> Perform()
    :: else
    fi;
    value = memory[address];
    if
    :: ARRIVED(item, value) ->
       awaited = awaited & ~(1 << item);
       d = item / PLACES;
       w = WORD_OF(item);
       if
       :: IS_HEADER(item) -> TakeHeader()
       :: IS_ESCAPE(item) -> TakeEscape()
       :: else -> TakeVector()
       fi
    :: else
    fi;
    performs = false; item = 0; address = 0; value = 0; d = 0; w = 0
  }
}

// Lane::Leave, and the check of what the call has returned.
inline Leave() {
  for (d : 0 .. PEERS - 1) {
    assert(!ok || PEER_AGREES(d));
    for (w : 0 .. WORDS - 1) {
      assert(!ok || !SENDS(PEER(d)) || got[d * 2 + w] == DATA_WORD(MADE(rank, d), w));
      got[d * 2 + w] = 0
    }
    MADE(rank, d) = 0
  }
  if
  :: !(ticket & CLOSED) -> ADVANCE(left[rank])
  :: else
  fi;
  ticket = 0; signature = 0; awaited = 0; differs = 0; ok = false; d = 0; w = 0
}

// What lane.h takes on trust: a kernel's stores are performed before the next one's wait returns.
inline EndKernel() {
  for (address : 0 .. MEMORY_SIZE - 1) {
    if
    :: holder[address] == _pid + 1 -> Perform()
    :: else
    fi
  }
  address = 0;
  running[rank] = (running[rank] + 1) % EPOCHS;
  call = (call + 2) % EPOCHS
}

// Two kernels of a stream are resident, so one process runs a rank's even calls and one its odd.
// Each ends after a kernel that was barred, since going on for ever would hide a peer's deadlock.
active [2 * RANKS] proctype Kernels() {
  byte rank = _pid / 2, call = _pid % 2;
  byte ticket, signature, differs, got[2 * PEERS];
  short awaited;
  bool ok;
  byte d, w, item, address, value, tops, changed;  // Zero between steps.
  bool escapes, performs;

  do
  :: stopped[rank] -> break
  :: atomic {
       !stopped[rank] && allowed[rank] == call ->
#ifdef BUG_NEXT_KERNEL_BEFORE_TICKET
       allowed[rank] = (call + 1) % EPOCHS
     }
     atomic {
#endif
       ticket = next_ticket[rank];
       ADVANCE(next_ticket[rank])
     }

     atomic {
       if
       :: stopped[rank] -> break
#ifdef BUG_NO_DEPENDENCY_WAIT
       :: !stopped[rank]
#else
       :: !stopped[rank] && running[rank] == call
#endif
       fi;
#ifndef BUG_NEXT_KERNEL_BEFORE_TICKET
       allowed[rank] = (call + 1) % EPOCHS;
#endif
       if
       :: MAY_FAIL -> failed[rank] = true; excused = true  // Another lane has given up.
       :: skip
       fi;
#ifdef BUG_FAILURE_FORGOTTEN
       failed[rank] = false;
#endif
       ok = !failed[rank] && !(ticket & CLOSED);
       if
       :: ok -> ChooseCall(); skip; d_step { Begin() }
       :: else -> d_step { Leave(); EndKernel() } break
       fi
     }

     do
     :: atomic { Poll() }
     :: atomic {
          if
          :: awaited == 0
          :: awaited != 0 && failed[rank] -> ok = false
          :: awaited != 0 && excused && timeout -> ok = false; failed[rank] = true
          :: awaited != 0 && MAY_FAIL -> ok = false; failed[rank] = true; excused = true
          fi;
          d_step { Leave() }
          break
        }
     :: atomic { MAY_FAIL -> stopped[rank] = true; excused = true; goto end }
     od;
     skip;
     d_step { running[rank] == call -> EndKernel() }
  od;
end:
  false
}

#ifdef CLOSES
// The Close kernel, Resources::IsIdle, and the unmapping of this rank's view of all workspaces.
active proctype Host() {
  byte closed_at;
  atomic {
    closed_at = next_ticket[0];
#ifdef BUG_CLOSE_NOT_ATOMIC
  }
  atomic {
#endif
    next_ticket[0] = next_ticket[0] | CLOSED;
    excused = true
  }
  if
  :: left[0] == closed_at -> unmapped[0] = true
  :: stopped[0]
  fi
}
#endif
