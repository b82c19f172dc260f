/** Settles as `work` does, or rejects when `signal` aborts. Leaves no listener behind. */
export function abortable<T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const abort = (): void => reject(signal.reason as Error);
    signal.addEventListener('abort', abort);
    void work()
      .then(resolve, reject)
      .finally(() => signal.removeEventListener('abort', abort));
  });
}

export function pause(ms: number, signal: AbortSignal): Promise<void> {
  let timer: ReturnType<typeof setTimeout>;
  return abortable<void>(
    signal,
    () => new Promise((resolve) => (timer = setTimeout(resolve, ms))),
  ).finally(() => clearTimeout(timer));
}

/** `work` gets a signal that is never aborted once it has succeeded, so its result stays readable. */
export async function limited<T>(
  ms: number,
  signal: AbortSignal,
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const controller = new AbortController();
  const late = new DOMException(`No whole answer within timeoutMs (${ms} ms).`, 'TimeoutError');
  const timer = setTimeout(() => controller.abort(late), ms);
  try {
    return await abortable(signal, () => work(controller.signal));
  } catch (error) {
    controller.abort(error);
    throw error;
  } finally {
    clearTimeout(timer);
  }
}
