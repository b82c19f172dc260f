import { types } from 'node:util';
import { ignore } from '../async.js';
import type { Graph, Member, Node, Slot } from './format.js';
import type { KnownClasses } from './known-classes.js';
import {
  classPrototypes,
  getterOf,
  hasGetters,
  hasMethods,
  hasPrivateMembers,
} from './prototypes.js';

/** What a schema expects at one place in a result. */
export interface Shape {
  member(name: string, ownerClass?: string): Shape;
  /** The node of an instance that the schema can restore, such as a scalar's. */
  nodeOf(instance: object, isKnown: boolean): Node | undefined;
  /** Whether an instance of an unknown class means the same here as plain data. */
  takesAsData(instance: object): Promise<boolean>;
}

interface Place {
  path: string;
  shape?: Shape;
}

const USE_DATA = 'Use only the data that you need from it.';
const MAKE_IT_KNOWN = 'Mark its class with @ObjectType(), or return plain data in its place.';

/** Describes one value, and throws for any part that would come back changed. It calls no getter. */
export class GraphWriter {
  /** Whether JSON alone gives the same value back. */
  isJson = true;
  private readonly nodes: Node[] = [];
  private readonly seen = new Map<object, Slot>();
  /** What must be awaited. It grows while it is worked through. */
  private readonly later: (() => Promise<unknown>)[] = [];

  constructor(
    private readonly classes: KnownClasses,
    private readonly what: string,
  ) {}

  async write(root: unknown, shape?: Shape): Promise<Graph> {
    const value = this.slot(root, { path: '', shape });
    for (const task of this.later) await task();
    return { value, nodes: this.nodes };
  }

  private slot(value: unknown, place: Place): Slot {
    if (isOwnSlot(value)) return value;
    if (value === undefined) return this.add(['undefined']);
    if (typeof value === 'bigint') return this.add(['bigint', String(value)]);
    if (Object.is(value, -0)) return this.add(['number', '-0']);
    if (typeof value === 'number') return this.add(['number', String(value)]);
    if (typeof value !== 'object') this.refuse(`a ${typeof value}`, place, USE_DATA);
    if (types.isDate(value)) return this.add(['date', String(value.getTime())]);
    if (Buffer.isBuffer(value)) return this.add(['bytes', value.toString('base64')]);
    if (types.isUint8Array(value)) {
      return this.add(['uint8array', Buffer.from(value).toString('base64')]);
    }
    if (this.seen.has(value)) {
      this.isJson = false;
      return this.seen.get(value)!;
    }
    if (Array.isArray(value)) return this.nest(value, () => ['list', this.items(value, place)]);
    if (types.isSet(value)) return this.nest(value, () => ['set', this.items(value, place)]);
    if (types.isMap(value)) {
      const entries = (): Slot[][] => [...value].map((entry) => this.items(entry, place));
      return this.nest(value, () => ['map', entries() as [Slot, Slot][]]);
    }
    if (typeof (value as PromiseLike<unknown>).then !== 'function')
      return this.object(value, place);
    const node: ['promise', Slot] = ['promise', null];
    const promise = Promise.resolve(value);
    // It is awaited later, or never if another member is refused first.
    promise.catch(ignore);
    this.later.push(async () => (node[1] = this.slot(await promise, place)));
    return this.nest(value, () => node);
  }

  private object(value: object, place: Place): Slot {
    const prototypes = classPrototypes(value);
    // An unknown subclass comes back as the nearest known class, whose decorators it inherits.
    const nearest = prototypes.findIndex((prototype) => this.classes.nameOf(prototype));
    const name = nearest < 0 ? undefined : this.classes.nameOf(prototypes[nearest]);
    const refuse = (fix: string): never =>
      this.refuse(`an instance of ${(prototypes[0] ?? value).constructor?.name}`, place, fix);

    const shape = prototypes.length > 0 ? place.shape : undefined;
    const node = shape?.nodeOf(value, nearest === 0);
    if (node) return this.add(node);
    if (shape && !name) {
      this.later.push(async () => (await shape.takesAsData(value)) || refuse(MAKE_IT_KNOWN));
    }
    // As plain data, an error would pass for a success in `instanceof`.
    if (types.isNativeError(value) || value instanceof Error) refuse(USE_DATA);
    const { toJSON } = value as { toJSON?: () => unknown };
    if (!name && typeof toJSON === 'function') {
      const json: unknown = toJSON.call(value);
      if (json !== value) return this.slot(json, place);
    }
    const lost = name ? prototypes.slice(0, nearest).some(hasMethods) : isOpaque(value, prototypes);
    if (lost || prototypes.some(hasPrivateMembers)) refuse(USE_DATA);
    if (name && this.classes.isAmbiguous(name)) refuse('Another class has its name. Rename one.');

    return this.nest(value, () => {
      const members = this.members(value, name ? prototypes : [], place, name);
      return name ? ['object', members, name] : ['object', members];
    });
  }

  private members(value: object, prototypes: object[], owner: Place, className?: string): Member[] {
    return Object.getOwnPropertyNames(value).map((name): Member => {
      const property = Object.getOwnPropertyDescriptor(value, name);
      if (!property?.enumerable || (className && this.classes.marks?.excludes(prototypes, name))) {
        this.isJson = false;
        return [name];
      }
      const member: unknown = property.get ? undefined : Reflect.get(value, name);
      if (isOwnSlot(member)) return [name, member];
      const place = { path: `${owner.path}.${name}`, shape: owner.shape?.member(name, className) };
      if (!property.get) return [name, this.slot(member, place)];
      // Some apps copy a class's getters to its instances, so that JSON shows them.
      if (prototypes.some((prototype) => getterOf(prototype, name))) {
        return [name, this.add(['getter'])];
      }
      return this.refuse('a getter', place, 'Use its value.');
    });
  }

  private items(items: Iterable<unknown>, { path, shape }: Place): Slot[] {
    return Array.from(items, (item, i) => this.slot(item, { path: `${path}[${i}]`, shape }));
  }

  /** Numbers the node before its members are written, so that they can refer to it. */
  private nest(value: object, describe: () => Node): Slot {
    const slot: Slot = [this.nodes.push(['undefined']) - 1];
    this.seen.set(value, slot);
    const node = (this.nodes[slot[0]] = describe());
    this.isJson &&= node[0] === 'list' || (node[0] === 'object' && !node[2]);
    return slot;
  }

  private add(node: Node): Slot {
    this.isJson = false;
    return [this.nodes.push(node) - 1];
  }

  private refuse(kind: string, { path }: Place, fix: string): never {
    const where = path ? `holds ${kind} at ${path.replace(/^\./, '')}` : `is ${kind}`;
    throw new TypeError(`Cannot store ${this.what} for a retry: it ${where}. ${fix}`);
  }
}

/** JSON holds it as it is, so it needs no node. */
function isOwnSlot(value: unknown): value is string | number | boolean | null {
  if (typeof value === 'number') return isFinite(value) && !Object.is(value, -0);
  return value === null || typeof value === 'string' || typeof value === 'boolean';
}

/** Its content is not in its properties, as with a `Response`, a stream or a `RegExp`. */
function isOpaque(value: object, prototypes: object[]): boolean {
  const isBuiltIn = Object.prototype.toString.call(value) !== '[object Object]';
  return isBuiltIn || Symbol.iterator in value || prototypes.some(hasGetters);
}
