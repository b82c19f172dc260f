/** Counts things by name. */
export class Tally extends Map<string, number> {
  add(name: string, count = 1): void {
    this.set(name, (this.get(name) ?? 0) + count);
  }

  override toString(): string {
    const parts = [...this].sort().map(([name, count]) => `${name}: ${count}`);
    return parts.join(', ') || 'none';
  }
}
