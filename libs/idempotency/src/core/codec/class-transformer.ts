import { ignore } from '../async.js';

export type Class = abstract new (...args: never[]) => unknown;

interface Mark {
  options?: { toClassOnly?: boolean; toPlainOnly?: boolean };
}

/** The uses of one decorator, by class and property. A use on the class itself has no property. */
type Marks = Map<unknown, Map<string | undefined, Mark>>;

/** What an app has said of its classes with class-transformer's decorators. */
export class TransformerMarks {
  private constructor(
    private readonly excluded: Marks,
    private readonly exposed: Marks,
    private readonly others: Marks[],
  ) {}

  /** A bundler sees this import, and gives it the same copy of the optional package as the app. */
  static async load(): Promise<TransformerMarks | undefined> {
    const found = await import('class-transformer').catch(ignore);
    if (!found?.Exclude) return undefined;
    const { Exclude, Expose, Transform, Type } = found;
    const others = [marksOf(Transform(ignore)), marksOf(Type())];
    return new TransformerMarks(marksOf(Exclude()), marksOf(Expose()), others);
  }

  classes(): Class[] {
    const all = [this.excluded, this.exposed, ...this.others].flatMap((marks) => [...marks.keys()]);
    return [...new Set(all)].filter((type) => typeof type === 'function') as Class[];
  }

  propertiesOf(type: Class): string[] {
    const all = [this.excluded, this.exposed, ...this.others];
    const names = all.flatMap((marks) => [...(marks.get(type)?.keys() ?? [])]);
    return [...new Set(names)].filter((name) => name !== undefined).sort();
  }

  /** Whether `instanceToPlain()` leaves the property out, whatever its options. */
  excludes(prototypes: object[], name: string): boolean {
    const isMarked = (marks: Marks): boolean =>
      prototypes.some(({ constructor }) => {
        const mark = marks.get(constructor)?.get(name);
        return mark && (!mark.options?.toClassOnly || mark.options.toPlainOnly);
      });
    const isOnClass = (marks: Marks): boolean =>
      !!marks.get(prototypes[0]?.constructor)?.has(undefined);
    const excludesAll = isOnClass(this.excluded) && !isOnClass(this.exposed);
    return isMarked(this.excluded) || (excludesAll && !isMarked(this.exposed));
  }
}

/**
 * The package does not export its storage, and in a bundle the file that holds it may be a second,
 * empty copy. So this decorates a class of its own, and sees which map is asked for that class.
 */
function marksOf(decorate: PropertyDecorator): Marks {
  class Probe {}
  const has = Reflect.get(Map.prototype, 'has');
  const asked: Marks[] = [];
  Map.prototype.has = function (this: Marks, key: unknown) {
    if (key === Probe) asked.push(this);
    return has.call(this, key);
  };
  try {
    decorate(Probe.prototype, 'probe');
  } finally {
    Map.prototype.has = has;
  }
  if (asked[0]?.delete(Probe)) return asked[0];
  throw new Error('This version of class-transformer hides its @Exclude() marks. Use 0.4 or 0.5.');
}
