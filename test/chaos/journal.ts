import { appendFileSync, createReadStream, mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Operation } from './operation.js';

const BATCH = 2_000;

/** What the clients were told. It is in a file, which no fault touches and no long run outgrows. */
export class Journal {
  length = 0;
  private readonly folder = mkdtempSync(join(tmpdir(), 'chaos-'));
  private readonly file = join(this.folder, 'journal');
  private unwritten: Operation[] = [];

  add(operation: Operation): void {
    this.length++;
    if (this.unwritten.push(operation) === BATCH) this.write();
  }

  async *batches(): AsyncGenerator<Operation[]> {
    this.write();
    let rest = '';
    for await (const chunk of createReadStream(this.file, 'utf8')) {
      const lines = (rest + chunk).split('\n');
      rest = lines.pop() ?? '';
      for (const line of lines) yield JSON.parse(line);
    }
  }

  remove(): void {
    rmSync(this.folder, { recursive: true, force: true });
  }

  private write(): void {
    appendFileSync(this.file, `${JSON.stringify(this.unwritten)}\n`);
    this.unwritten = [];
  }
}
