/** Runs tasks one after another. The first starts at once. */
export class SerialQueue {
  private unfinished = 0;
  private tail: Promise<unknown> = Promise.resolve();
  private readonly done = (): void => void this.unfinished--;

  get isBusy(): boolean {
    return this.unfinished > 0;
  }

  /** Resolves once the tasks that are there now have ended. */
  drained(): Promise<unknown> {
    return this.tail;
  }

  enqueue<T>(task: () => Promise<T>): Promise<T> {
    const result = this.unfinished++ ? this.tail.then(task) : task();
    this.tail = result.then(this.done, this.done);
    return result;
  }
}
