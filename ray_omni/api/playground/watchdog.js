// Notices a connection that has died without closing.

const TICK_MS = 1000;
/** After this many ticks of silence, the server is asked for a sign of life. */
const QUIET_TICKS = 3;
const DEAD_TICKS = 10;

/**
 * Until `signal` aborts, this calls `ask` while the server is quiet, and `onDead` if it stays so.
 * It returns the function to call at each sign of life. Ticks are counted, since a sleeping laptop's clock goes on.
 */
export function watch(signal, ask, onDead) {
  let ticks = 0;
  const timer = setInterval(() => {
    ticks++;
    if (ticks === QUIET_TICKS) ask();
    if (ticks === DEAD_TICKS) onDead();
  }, TICK_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  return () => (ticks = 0);
}
