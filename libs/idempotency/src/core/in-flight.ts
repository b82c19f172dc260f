/** A client may hold this many keys for each free place, so each leaves room for the next. */
const SHARE = 9;

/** Counts the keys that run on this instance. */
export class InFlight {
  total = 0;
  private readonly byClient = new Map<string | undefined, number>();

  constructor(readonly max = 1_000) {}

  /** Returns whether there was room. */
  enter(client: string | undefined): boolean {
    const own = this.byClient.get(client) ?? 0;
    if (own >= SHARE * (this.max - this.total)) return false;
    this.total++;
    this.byClient.set(client, own + 1);
    return true;
  }

  /** For the log of a refusal. */
  describeBusiest(): string {
    let [name, most]: [string | undefined, number] = [undefined, 0];
    for (const [client, count] of this.byClient) if (count > most) [name, most] = [client, count];
    return `The busiest client, ${name ?? 'that of requests with no key'}, holds ${most}.`;
  }

  leave(client: string | undefined): void {
    const own = this.byClient.get(client)!;
    this.total--;
    if (own > 1) this.byClient.set(client, own - 1);
    else this.byClient.delete(client);
  }
}
