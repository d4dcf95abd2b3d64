package allfold;

/**
 * One rank's traffic on one route.
 *
 * @param calls the calls made; a captured call counts once, however often it is replayed
 * @param bytes their input bytes
 */
public record Counters(long calls, long bytes) {}
