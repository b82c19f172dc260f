/** Clients take turns, so one client's backlog delays another by one item at most. */
export class FairQueue<T> {
  private readonly lines = new Map<string | undefined, T[]>();

  get isEmpty(): boolean {
    return this.lines.size === 0;
  }

  push(client: string | undefined, item: T): void {
    const line = this.lines.get(client);
    if (line) line.push(item);
    else this.lines.set(client, [item]);
  }

  shift(): T | undefined {
    for (const [client, line] of this.lines) {
      if (line.length > 1 && this.lines.size === 1) return line.shift();
      this.lines.delete(client);
      if (line.length > 1) this.lines.set(client, line);
      return line.shift();
    }
    return undefined;
  }
}
