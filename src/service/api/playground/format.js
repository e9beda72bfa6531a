// Times, sizes and errors as text.

const NOT_MEASURED = "n/a";

/** @param {number | null} ms */
export function duration(ms) {
  if (ms === null) return NOT_MEASURED;
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`;
}

/** @param {number | null} bytes */
export function size(bytes) {
  if (bytes === null) return NOT_MEASURED;
  if (bytes < 1024) return `${bytes} B`;
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 3);
  return `${(bytes / 1024 ** power).toFixed(1)} ${["KiB", "MiB", "GiB"][power - 1]}`;
}

/** @param {string | null} timestamp */
export function date(timestamp) {
  return timestamp ? new Date(timestamp).toLocaleString() : "";
}

/** @param {unknown} error */
export function message(error) {
  return error instanceof Error ? error.message : String(error);
}
