import type { GraphQLNamedType, GraphQLScalarType, GraphQLType, GraphQLUnionType } from 'graphql';

// Types are told apart by shape, so that this file loads in an app without `graphql`.

export function isScalar(type?: GraphQLNamedType): type is GraphQLScalarType {
  return !!type && 'parseValue' in type;
}

/** Its `resolveType` may ask for the class. */
export function isAbstract(type?: GraphQLNamedType): type is GraphQLUnionType {
  return !!type && 'resolveType' in type;
}

export function namedType(type: GraphQLType): GraphQLNamedType {
  return 'ofType' in type ? namedType(type.ofType) : type;
}
