package allfold;

/**
 * The way that a call would take.
 *
 * @param backend what would carry the data
 * @param algorithm how it would do so
 * @param reason why, for people to read
 */
public record Route(Backend backend, Algorithm algorithm, String reason) {}
