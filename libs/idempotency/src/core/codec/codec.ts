import { TransformerMarks } from './class-transformer.js';
import { type Graph, GRAPH_MARK, isGraph } from './format.js';
import { KnownClasses, type NamedClass } from './known-classes.js';
import { readGraph, type Reviver } from './read.js';
import { GraphWriter, type Shape } from './write.js';

/** Turns what steps, `run()` and mutations return into bytes, and back into the same value. */
export class Codec {
  private known = new KnownClasses();

  get classes(): KnownClasses {
    return this.known;
  }

  /** Called as the store opens. `find` lists the app's entities and object types. */
  async open(find: () => NamedClass[]): Promise<void> {
    this.known = new KnownClasses(find, await TransformerMarks.load());
  }

  /** `what` names the value in errors. `undefined` is no bytes at all. */
  async encode(value: unknown, what: string, shape?: Shape): Promise<Buffer> {
    if (value === undefined && !shape) return Buffer.alloc(0);
    const writer = new GraphWriter(this.known, what);
    const graph = await writer.write(value, shape);
    if (writer.isJson && !shape) return Buffer.from(JSON.stringify(readGraph(graph, this.known)));
    return Buffer.concat([GRAPH_MARK, Buffer.from(JSON.stringify(graph))]);
  }

  decode(bytes: Buffer, reviver?: Reviver): unknown {
    if (bytes.length === 0) return undefined;
    const isMarked = isGraph(bytes);
    const json: unknown = JSON.parse(bytes.toString('utf8', isMarked ? GRAPH_MARK.length : 0));
    // Format 2 stored the graph of a mutation without the mark.
    return isMarked || reviver ? readGraph(json as Graph, this.known, reviver) : json;
  }
}
