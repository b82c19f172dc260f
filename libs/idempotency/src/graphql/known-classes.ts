type Class = abstract new (...args: never[]) => unknown;

/** What TypeORM's `EntityMetadata` says of an entity and the classes embedded in it. */
export interface EntityClass {
  target: unknown;
  allEmbeddeds: { type: unknown }[];
}

/** The classes that every instance of the app can find by name, so that a replay can have them. */
export class KnownClasses {
  private readonly names = new Map<unknown, string>();
  private readonly prototypes = new Map<string, object>();

  static async of(entities: EntityClass[]): Promise<KnownClasses> {
    const { TypeMetadataStorage } = await import('@nestjs/graphql');
    const types = [
      ...TypeMetadataStorage.getObjectTypesMetadata(),
      ...TypeMetadataStorage.getInterfacesMetadata(),
    ];
    const entityClasses = entities
      .flatMap(({ target, allEmbeddeds }) => [target, ...allEmbeddeds.map(({ type }) => type)])
      .filter((target) => typeof target === 'function');
    // Part of the stored format. A class that is both is stored under the later name.
    return new KnownClasses([
      ...entityClasses.map((target) => [`entity:${target.name}`, target] as [string, Class]),
      ...types.map(({ name, target }) => [`type:${name}`, target] as [string, Class]),
    ]);
  }

  constructor(classes: [name: string, Class][]) {
    const shared = new Set<string>();
    for (const [name, { prototype }] of classes) {
      if ((this.prototypes.get(name) ?? prototype) !== prototype) shared.add(name);
      this.prototypes.set(name, prototype as object);
    }
    for (const [name, { prototype }] of classes) {
      if (shared.has(name)) this.prototypes.delete(name);
      else this.names.set(prototype, name);
    }
  }

  nameOf(value: object): string | undefined {
    return this.names.get(Object.getPrototypeOf(value));
  }

  prototypeOf(name: string): object | undefined {
    return this.prototypes.get(name);
  }
}
