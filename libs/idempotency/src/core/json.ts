/** The part of class-transformer's metadata storage in use here. */
interface Marks {
  getStrategy(type: unknown): string;
  getExcludedProperties(type: unknown, direction: number): string[];
  getExposedProperties(type: unknown, direction: number): string[];
}

/** `TransformationType.CLASS_TO_PLAIN` */
const TO_PLAIN = 1;

/** In a variable, so that neither the compiler nor a bundler insists on this optional package. */
const STORAGE = 'class-transformer/cjs/storage.js';

let loading: Promise<Marks | undefined> | undefined;

export type Replacer = (this: unknown, name: string, value: unknown) => unknown;

/** A replacer for `JSON.stringify` that drops the fields marked `@Exclude()`, and no others. */
export async function withoutExcluded(): Promise<Replacer | undefined> {
  const marks = await (loading ??= import(STORAGE).then(
    (storage: { defaultMetadataStorage: Marks }) => storage.defaultMetadataStorage,
    () => undefined,
  ));
  if (!marks) return undefined;
  return function (name, value) {
    // `value` may come from a `toJSON()`, which has lost the class.
    const original = (this as Record<string, unknown> | undefined)?.[name] ?? value;
    return shownPart(marks, value?.constructor === Object ? original : value, value);
  };
}

function shownPart(marks: Marks, instance: unknown, value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  const type = instance?.constructor;
  if (type === Object || typeof type !== 'function') return value;
  const excluded = marks.getExcludedProperties(type, TO_PLAIN);
  const isClosed = marks.getStrategy(type) === 'excludeAll';
  if (excluded.length === 0 && !isClosed) return value;
  const exposed = isClosed ? marks.getExposedProperties(type, TO_PLAIN) : undefined;
  const isShown = (name: string): boolean =>
    !excluded.includes(name) && (exposed?.includes(name) ?? true);
  return Object.fromEntries(Object.entries(value).filter(([name]) => isShown(name)));
}

/** The stored form of a result. `undefined` is no bytes at all. */
export async function toJson(value: unknown): Promise<Buffer> {
  return Buffer.from(JSON.stringify(value, await withoutExcluded()) ?? '');
}

export function fromJson(json: Buffer): unknown {
  return json.length > 0 ? JSON.parse(json.toString()) : undefined;
}
