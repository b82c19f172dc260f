import { IdempotencyException } from '../exception.js';
import type { Class, TransformerMarks } from './class-transformer.js';

interface Transformer {
  to(value: unknown): unknown;
  from(value: unknown): unknown;
}

export interface NamedClass {
  /** Part of the stored format, such as `entity:Order`. */
  name: string;
  type: Class;
  /** Those of a TypeORM entity. */
  columns?: { propertyName: string; transformer?: Transformer | Transformer[] }[];
}

/** The classes that every instance of the app can find by name, so that a retry can have them. */
export class KnownClasses {
  private readonly names = new WeakMap<object, string | undefined>();
  private readonly byName = new Map<string, NamedClass | 'ambiguous'>();

  /** `find` is asked again for each class that is new, since an app may load modules lazily. */
  constructor(
    private readonly find: () => NamedClass[] = () => [],
    readonly marks?: TransformerMarks,
  ) {}

  nameOf(prototype: object): string | undefined {
    if (!this.names.has(prototype)) this.refresh();
    if (!this.names.has(prototype)) this.names.set(prototype, undefined);
    return this.names.get(prototype);
  }

  isAmbiguous(name: string): boolean {
    return this.byName.get(name) === 'ambiguous';
  }

  named(name: string): NamedClass {
    if (!this.byName.has(name)) this.refresh();
    const found = this.byName.get(name);
    return found && found !== 'ambiguous' ? found : lacks(name);
  }

  private refresh(): void {
    const { marks, byName, names } = this;
    // DTOs often share a name. Then their decorated properties tell them apart, or their order.
    const counts = new Map<string, number>();
    const decorated = (marks?.classes() ?? []).flatMap((type) => {
      const full = `class:${type.name}(${marks!.propertiesOf(type).join()})`;
      counts.set(full, (counts.get(full) ?? 0) + 1);
      return [`${full}${counts.get(full)}`, `class:${type.name}`].map((name) => ({ name, type }));
    });
    const classes = [...decorated, ...this.find()];
    for (const known of classes) {
      const other = byName.get(known.name) ?? known;
      const isShared = other === 'ambiguous' || other.type !== known.type;
      byName.set(known.name, isShared ? 'ambiguous' : known);
    }
    // A class is stored under the last of its names that no other class has.
    for (const { name, type } of classes) {
      const prototype = type.prototype as object;
      if (!this.isAmbiguous(name) || !names.get(prototype)) names.set(prototype, name);
    }
  }
}

/** During a deploy, another instance may have it. */
export function lacks(name: string): never {
  const reason = `The stored result holds a ${name}, which this instance does not have.`;
  throw new IdempotencyException('idempotency_unavailable', reason);
}
