/** Counts the keys that run on this instance. The last tenth is kept for clients that have none. */
export class InFlight {
  total = 0;
  private readonly byClient = new Map<string | undefined, number>();

  constructor(readonly max = 1_000) {}

  /** Returns whether there was room. */
  enter(client: string | undefined): boolean {
    const own = this.byClient.get(client) ?? 0;
    if (this.total >= (own > 0 ? Math.ceil(this.max * 0.9) : this.max)) return false;
    this.total++;
    this.byClient.set(client, own + 1);
    return true;
  }

  leave(client: string | undefined): void {
    const own = this.byClient.get(client)!;
    this.total--;
    if (own > 1) this.byClient.set(client, own - 1);
    else this.byClient.delete(client);
  }
}
