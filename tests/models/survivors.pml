/* The survivors' protocol: core/bootstrap/roll_call.cc, on the links of core/bootstrap/mesh.cc.
 *
 * A communicator has failed. Each rank calls survivors() at any moment, or frees the communicator.
 *
 * Time is left out, so each verdict that rests on it may be given at any moment: a rank may take any
 * other for silent, or for present once that one has called, on news of any age. That covers ranks
 * that stop and resume, since a stopped rank is one that takes no step; its kernel still queues
 * what is sent to it. It also covers every loss of a call or of an answer to one, and every way of
 * choosing a leader. The list, a guest's first step and its result may be lost too, as may the
 * notices that the survivors pass on. A rank may give up at any step, which covers each error that
 * the code can raise, and means that the model says nothing of whether a call ends.
 *
 *   RANKS      how many there are
 *   CRASHES    how many may die, at any step
 *   FOREIGN    this rank's address refuses all connections while it lives, as behind NAT or a firewall
 *   PARTITION  any notice may be lost
 *   QUORUM     the option
 *
 * It asserts that all ranks that get a communicator get the same one, that they are in it, and that
 * by then every rank that is left out and has not gone has a notice (short of a partition).
 *
 * It assumes that Mesh::surely_gone is never true of a rank whose gate is open, and that a leader's
 * notice arrives within the time that the code waits for it: by letter, or else over a link, which
 * the leader has with a FOREIGN rank. Where either fails, the network counts as partitioned.
 */
#ifndef RANKS
#define RANKS 3
#endif
#ifndef CRASHES
#define CRASHES 0
#endif

#define BIT(r) (1 << (r))
#define ALL (BIT(RANKS) - 1)
#define HAS(set, r) (((set) & BIT(r)) != 0)
#define COUNT(s) (((s) & 1) + ((s) >> 1 & 1) + ((s) >> 2 & 1) + ((s) >> 3 & 1) + ((s) >> 4 & 1))
#define EACH(r) for (r : 0 .. RANKS - 1)

#if defined(QUORUM) && defined(BUG_HALF_IS_A_QUORUM)
#define QUORATE(set) (2 * COUNT(set) >= RANKS)
#elif defined(QUORUM) && !defined(BUG_QUORUM_IGNORED)
#define QUORATE(set) (2 * COUNT(set) > RANKS)
#else
#define QUORATE(set) true
#endif

/* Mesh::surely_gone. */
#if defined(FOREIGN) && defined(BUG_ANY_REFUSAL_IS_DEATH)
#define SEEN_GONE(r) (HAS(closed, r) || r == FOREIGN)
#else
#define SEEN_GONE(r) HAS(closed, r)
#endif

/* Sets of ranks. */
byte called;  /* In RollCall, now or earlier. */
byte closed;  /* The failed channel's gate and links are closed. */
byte ended;   /* It has returned, or died. */
byte noticed; /* A notice waits in its kernel, or has been read. */

byte offer[RANKS];    /* The members in a leader's list. */
byte welcomed[RANKS]; /* Those to whom it has been sent. */
byte votes[RANKS];    /* Those whose part of the new channel's first step it has. */
byte result;          /* The leaders who have completed that step. */
byte crashes;
byte formed; /* The members of the communicator that a rank has been given. */

inline finish() {
  closed = closed | BIT(me);
  ended = ended | BIT(me);
  called = called & ~BIT(me);
  noticed = noticed & ~BIT(me);
  present = 0;
  out = 0;
  r = 0;
  goto done
}

#define MAY_CRASH :: atomic { crashes < CRASHES -> crashes++; finish() }

inline succeed(members) {
  assert(HAS(members, me));
  assert(formed == 0 || formed == members);
#ifndef PARTITION
  assert((members | closed | noticed) == ALL);
#endif
  formed = members;
  finish()
}

active[RANKS] proctype rank() {
  byte me = _pid;
  byte present; /* The guests of a leader, and itself. */
  byte out;     /* Those that it has left out, or seen gone. */
  byte r;

  /* Busy. Its thread answers for it, but does not make it present. */
  if
  :: called = called | BIT(me)
  :: atomic { finish() }
  fi;

  /* Survivor::Run. */
calling:
  do
  MAY_CRASH
  /* A notice is read, or the call is interrupted, or it finds no quorum. */
  :: atomic { finish() }
  /* Survivor::Accept: the first list that is read is the only one. */
  :: atomic {
       select (r : 0 .. RANKS - 1);
       if
       :: HAS(welcomed[r], me) -> goto guest
       :: else -> r = 0
       fi
     }
  /* Survivor::Lead, for one rank. Once left out, a rank stays so. */
  :: atomic {
       select (r : 0 .. RANKS - 1);
       if
       :: r == me || HAS(out, r)
       :: r != me && !HAS(out, r) && SEEN_GONE(r) -> out = out | BIT(r)
       :: r != me && !HAS(out, r) && !HAS(closed, r) ->
          out = out | BIT(r);
#ifndef BUG_NO_NOTICE
          if
#if defined(FOREIGN) && defined(BUG_NOTICE_BY_LETTER_ONLY)
          :: r == FOREIGN
          :: r != FOREIGN -> noticed = noticed | BIT(r)
#else
          :: noticed = noticed | BIT(r)
#endif
#if defined(PARTITION) || defined(BUG_NOTICE_NOT_AWAITED)
          :: skip
#endif
          fi
#endif
       fi;
       r = 0
     }
#ifdef BUG_QUEUE_READ_FIRST
  :: atomic { !HAS(noticed, me) -> present = BIT(me) }
#endif
  /* All lower ranks are out, all others have called, and then it reads its own queue. */
  :: atomic {
       (out & (BIT(me) - 1)) == BIT(me) - 1 && (ALL & ~out & ~called & ~ended) == 0 &&
       QUORATE(ALL & ~out) &&
#ifdef BUG_QUEUE_READ_FIRST
       present != 0
#else
       !HAS(noticed, me)
#endif
       -> present = ALL & ~out; offer[me] = present; out = 0; break
     }
  od;

  /* Survivor::Conclude, one guest at a time. */
  do
  MAY_CRASH
  :: atomic {
       r < RANKS ->
       do
       :: r < RANKS && (r == me || !HAS(present, r)) -> r++
       :: else -> break
       od;
       if
       :: r < RANKS -> welcomed[me] = welcomed[me] | BIT(r); r++
       :: else
       fi
     }
  :: atomic { r == RANKS -> r = 0; closed = closed | BIT(me); break }
  od;

  /* The first step of the new channel, which may always time out. */
  if
  :: atomic {
#ifndef BUG_NO_FIRST_STEP
       (votes[me] | BIT(me)) == present ->
#endif
       result = result | BIT(me);
       succeed(present)
     }
  :: atomic { finish() }
  fi;

guest:
  atomic {
    out = 0;
    present = 0;
    votes[r] = votes[r] | BIT(me);
#ifndef BUG_SECOND_TRY
    closed = closed | BIT(me)
#endif
  }
  if
#ifdef BUG_NO_FIRST_STEP
  :: atomic { succeed(offer[r]) }
#else
  :: atomic { HAS(result, r) -> succeed(offer[r]) }
#endif
#ifdef BUG_SECOND_TRY
  :: atomic { r = 0; goto calling }
#endif
  :: atomic { finish() }
  fi;

done:
  skip
}
